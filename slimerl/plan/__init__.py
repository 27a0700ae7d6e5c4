"""Decides from the options and the hardware which roles a job has, and where they run."""

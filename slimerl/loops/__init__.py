"""The training loops, and the job that they drive."""

"""Metrics, the console, trackers and the report."""

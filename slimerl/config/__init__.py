"""Typed options, their checks and the Plan. Imports neither torch nor Ray."""

"""Saves checkpoints and exports, and finds them again."""

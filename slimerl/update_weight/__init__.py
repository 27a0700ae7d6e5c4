"""Gives the engines the trainer's weights."""

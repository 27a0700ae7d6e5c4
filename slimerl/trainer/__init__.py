"""Drives the trainer's ranks through the passes and optimizer steps of each rollout."""

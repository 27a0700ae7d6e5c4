"""Generates and scores the samples of each rollout and evaluation."""

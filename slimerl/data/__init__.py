"""Reads prompts and dumps, and hands out groups of samples."""

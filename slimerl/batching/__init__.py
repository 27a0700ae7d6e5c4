"""Prefix trees, micro-batches and balance over ranks, as pure functions."""

"""Keeps the inference engines alive, and carries requests to them."""

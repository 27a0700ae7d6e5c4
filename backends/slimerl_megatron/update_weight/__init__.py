"""Hugging Face-named weight buckets, and the ways they leave a rank."""

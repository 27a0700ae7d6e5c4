"""Holds our Triton kernels for decoding: attention that reads a shared prefix once, layers, and sampling."""

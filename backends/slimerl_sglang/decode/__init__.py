"""Our Triton kernels for an engine's decode step: attention that reads a shared prefix once, and sampling."""

"""Our modules for Megatron's layer spec, one kind of layer a file."""

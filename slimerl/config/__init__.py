"""Declares the options, and reads them from flags, YAML or keywords."""

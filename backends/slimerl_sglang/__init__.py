"""The engine: SGLang servers."""

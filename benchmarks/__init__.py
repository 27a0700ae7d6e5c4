"""Speed and memory targets. Each module runs as `python -m benchmarks.NAME`."""

"""What the layers pass to each other: samples, batches, errors, and the Protocols of hooks and backends."""

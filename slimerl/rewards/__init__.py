"""Built-in rewards, and the processes that run them."""

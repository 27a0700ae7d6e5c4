"""What the driver and the backends both need of the operating system: tasks, sockets and files."""

"""Takes a Config to a finished run: checks the inputs, starts the roles, and restarts after a death."""

"""Generates with SGLang. `server.py` starts a server, and `client.py` speaks to one."""

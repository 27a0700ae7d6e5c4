"""All that exists only for slime's scripts and plug-ins."""

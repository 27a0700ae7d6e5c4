"""Turns slime's flags, plug-ins and `slime.*` imports into ours, before a run starts."""

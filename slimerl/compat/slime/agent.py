"""slime's agent harness has no stand-in."""

raise ImportError("slime.agent has no stand-in; give the agent to --agent-function-path or --agent-command")

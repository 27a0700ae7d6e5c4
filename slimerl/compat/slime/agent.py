"""slime's agent harness has no stand-in."""

raise ImportError(
    "slime.agent has no stand-in; give the agent as it is to --agent-function-path or --agent-command, "
    "or write it with slimerl.Episode"
)

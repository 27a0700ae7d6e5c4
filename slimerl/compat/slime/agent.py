"""slime's agent harness has no stand-in."""

raise ImportError(
    "slime.agent has no stand-in; write the agent as a --custom-generate-function-path with slimerl.Episode"
)

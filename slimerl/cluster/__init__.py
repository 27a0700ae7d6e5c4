"""Ray: the private cluster, placement, the actor group and preflight checks."""

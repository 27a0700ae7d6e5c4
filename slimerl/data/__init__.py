"""Samples, prompt files, the data source, rollout dumps and checkpoint folders."""

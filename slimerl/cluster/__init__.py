"""Runs a job's processes on Ray: starts or joins a cluster, places them, checks them and calls them."""

"""Checks and times pooling calls, for `mlxpool bench` and scripts/bench_peers.py."""

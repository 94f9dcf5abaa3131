"""Checks and times pooling calls, for `mlxpool bench` and benchmarks/."""

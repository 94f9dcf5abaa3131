"""The public functions, `patch` and `explain`: each checks its arguments and names an op."""

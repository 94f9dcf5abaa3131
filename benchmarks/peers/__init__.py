"""The window pools of `mlxpool bench all`, beside every other library."""

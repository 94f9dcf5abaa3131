"""The cases that `mlxpool check` runs, and how each is compared with the reference."""

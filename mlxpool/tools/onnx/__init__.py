"""What `mlxpool inspect` and `mlxpool run` do with a model."""

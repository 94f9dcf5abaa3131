"""What the plain MLX forms of the ops share."""

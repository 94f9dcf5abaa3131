"""One module for each op: its reducer, its plain MLX form, its gradient and its cost."""

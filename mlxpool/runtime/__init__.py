"""Back ends, caches, tuning files and the first-use check."""

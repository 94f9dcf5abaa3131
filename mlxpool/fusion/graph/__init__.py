"""A function's work as a graph: recording it, rewriting it and running it."""

"""What is worked out about a graph, or changed in it, before it runs."""

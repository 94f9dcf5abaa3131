"""For each kind of fused kernel, the search for the parts of a graph that it can run."""

"""Each kind of fused kernel as an op, and the search for the parts of a graph that it can run."""

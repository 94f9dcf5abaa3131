"""What a graph is made of: tensors, nodes, and the converter that each node runs."""

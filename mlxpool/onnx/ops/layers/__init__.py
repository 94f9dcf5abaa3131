"""A network's layers and activations, in floats and quantised."""

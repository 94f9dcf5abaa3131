"""One module for each kind of fused kernel."""

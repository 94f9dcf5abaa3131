"""Which input cells belong to each output, for each kind of window."""

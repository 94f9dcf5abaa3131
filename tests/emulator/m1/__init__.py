"""Compiles kernels to the machine code of an M1, with Mesa. Nothing here runs them."""

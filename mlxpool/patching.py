"""Pickles of patched layers name the function that rebuilds them by this path."""

from mlxpool.api.patching import _new_layer

__all__ = ["_new_layer"]

"""Pools over the bins of boxes."""

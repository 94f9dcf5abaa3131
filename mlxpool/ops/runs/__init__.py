"""Pools over runs of tokens."""

"""Sampling maps at points."""

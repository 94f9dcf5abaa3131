"""Elementwise work as a graph of values, and as kernel text."""

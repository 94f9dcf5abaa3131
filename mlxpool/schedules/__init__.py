"""Decides which kernel runs a problem, and with what grid. Pure Python: it needs no GPU."""

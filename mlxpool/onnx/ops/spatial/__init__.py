"""Ops that pool or resample a feature map."""

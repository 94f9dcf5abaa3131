"""Ops on tensors of any meaning, and control flow."""

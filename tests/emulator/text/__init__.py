"""Reads a kernel's source: its tokens, Metal's rules for them, and their translation to C++."""

"""Runs the Metal kernels on NVIDIA GPUs, compiled by NVRTC."""

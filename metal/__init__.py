"""The kernels, written once in Metal, and their `mx.fast.metal_kernel` launcher."""

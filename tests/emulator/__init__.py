"""Run Metal kernels on a Linux CPU, under sanitizers, and lint them for Metal's limits.

`metal_kernel` stands in for `mx.fast.metal_kernel`. A call passes through these modules:

    kernel      asks MLX for the source it would hand to Apple's compiler
    node        makes the launch a lazy node of MLX's graph, which runs the steps below
    build       preprocesses, lints and compiles that source, cached on disk
    buffers     lays the arrays out as Metal would bind them
    runner      runs the grid twice, forwards and backwards, in a sanitized process

As on a Mac, a fault comes out of mx.eval as a RuntimeError. Its text starts with the kind of fault:
LintError, CompileError or RunError.

This is a model of the language (metal_shim.h), not Apple's compiler. It has no SIMD-group
functions, atomics or vector arithmetic, and knows nothing of fast math or register pressure.
"""

from .kernel import metal_kernel
from .toolchain import missing_tools

__all__ = ["metal_kernel", "missing_tools"]

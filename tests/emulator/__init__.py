"""Run Metal kernels on a Linux CPU, under sanitizers, and lint them for Metal's limits.

`metal_kernel` stands in for `mx.fast.metal_kernel`. A call passes through these modules:

    kernel      asks MLX for the source it would hand to Apple's compiler
    node        makes the launch a lazy node of MLX's graph, which runs the steps below
    launch      checks Metal's limits, and that two walks of the grid agree
    build       preprocesses, lints and compiles that source, cached on disk
    alignment   adds CUDA's rule of alignment to that build, as a mode
    buffers     lays the arrays out as Metal would bind them
    runner      runs a walk in a process (host/) that checks every access, barrier and shuffle

As on a Mac, a fault comes out of mx.eval as a RuntimeError. Its text starts with the kind of fault:
LintError, CompileError or RunError.

This is a model of the language (shim/), not Apple's compiler. docs/apple.md lists its rules.
"""

from .device import Device, emulating, needing_alignment
from .huge import Rehearsal
from .kernel import metal_kernel
from .toolchain import missing_tools

__all__ = ["Device", "Rehearsal", "emulating", "metal_kernel", "missing_tools", "needing_alignment"]

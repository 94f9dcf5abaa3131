"""Makes this machine look like a Mac."""

from contextlib import contextmanager
from unittest import mock

import mlx.core as mx

from mlxpool.metal import launcher
from mlxpool.runtime import backends
from tests import emulator


def forget_kernels():
    for remembered in (launcher.compiled, launcher.has_shuffles, backends.gpu_backend):
        remembered.cache_clear()


@contextmanager
def as_a_mac():
    """Yields the Metal back end, with the emulator behind it unless this is a Mac."""
    forget_kernels()
    try:
        if mx.metal.is_available():
            yield backends.gpu_backend("metal")
            return
        with (
            mock.patch.object(mx.fast, "metal_kernel", emulator.metal_kernel),
            mock.patch.object(backends, "gpu_name", lambda: "metal"),
            mock.patch.object(backends, "on_gpu", lambda stream=None: True),
        ):
            yield backends.gpu_backend("metal")
    finally:
        forget_kernels()

"""Makes this machine look like a Mac."""

from contextlib import contextmanager
from unittest import mock

import mlx.core as mx

from mlxpool.metal import launcher
from mlxpool.runtime import backends, first_use
from mlxpool.runtime.first_use import each_in_turn, prove
from tests import emulator


def forget_kernels():
    for remembered in (launcher.compiled, launcher.has_shuffles, backends.gpu_backend):
        remembered.cache_clear()


def _prove_by_both_rules(*arguments):
    """Every kernel that a test launches is proved first, so this reaches them all with no build."""
    prove(*arguments)
    with emulator.needing_alignment():
        # A test's own launch is on aligned arrays, and is held to this rule already.
        prove(*arguments, lambda inputs: each_in_turn(inputs)[1:])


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
            mock.patch.object(first_use, "prove", _prove_by_both_rules),
        ):
            yield backends.gpu_backend("metal")
    finally:
        forget_kernels()

"""Seeded random calls against the reference: values, indices and gradients."""

import mlx.core as mx
import numpy as np
import pytest

from tests.ops import cases
from tests.ops.support import TOLERANCES, assert_matches_reference

EVERY_KIND = pytest.mark.parametrize("kind", cases.KINDS, ids=lambda kind: kind.__name__)


@EVERY_KIND
def test_random_calls_match_the_reference(kind, backend):
    emulated = backend != "mlx" and mx.default_device() == mx.cpu
    for seed in range(1 if emulated else 24 if mx.default_device() == mx.cpu else 9):
        dtype = list(TOLERANCES)[seed % 3]
        name, x, args, options = kind(np.random.default_rng(seed), dtype)
        assert_matches_reference(name, x, *args, dtype=dtype, **options)

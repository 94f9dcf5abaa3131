"""Min pooling gets every schedule and derivative from its order alone."""

import mlx.core as mx
import numpy as np
import pytest
import torch

import mlxpool
from mlxpool import reference
from tests.cases import INTEGERS, Case
from tests.spy import launches
from tests.variant_cases import EVEN, VARIANTS, variant_case

SCHEDULES = ["direct", "vector-3d", "chunked", "staged-1d", "reduce-sliding"]


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_schedule(kernels, name):
    case, forced = variant_case(name, "min")
    with launches(kernels, forced) as ran:
        case.check_values()
        case.check_indices()
        case.check_gradient()
    assert ran["pool"] == ran["indices"] == VARIANTS[name][3]


@pytest.mark.parametrize("dtype", [mx.float32, INTEGERS[0], INTEGERS[5]], ids=str)
def test_padding_never_wins(backend, dtype):
    case = Case("min_pool2d", (2, 8, 7, 9), {**EVEN, "padding": 4}, dtype=dtype, values="special")
    case.check_values()
    case.check_indices()


def test_ties_can_be_split(backend):
    Case("min_pool2d", (2, 8, 7, 9), EVEN, values="special").check_gradient(ties="split")


def test_it_is_pytorchs_maximum_of_the_negated_input():
    x = np.random.default_rng(0).integers(-3, 3, (2, 3, 9, 8)).astype(np.float32)
    values, indices = torch.nn.functional.max_pool2d(-torch.tensor(x), **EVEN, return_indices=True)
    for library, array in ((mlxpool, mx.array(x)), (reference, x)):
        result = library.min_pool2d(array, **EVEN, return_indices=True, layout="NCHW")
        np.testing.assert_array_equal(np.array(result[0]), -values.numpy())
        np.testing.assert_array_equal(np.array(result[1]), indices.numpy())

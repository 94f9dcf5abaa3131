"""MLX puts an input of under eight elements in `constant` memory, where no kernel can take it."""

import mlx.core as mx
import pytest

import mlxpool
from mlxpool.metal import launcher
from tests import emulator
from tests.comparing import assert_close
from tests.spy import launches


@pytest.mark.parametrize("shape", [(), (1,), (7,), (2, 1, 3), (0, 3)])
def test_a_small_operand_costs_no_dispatch(shape):
    events = []
    mx.export_function(events.append, lambda x: launcher.in_device_space(x, None), mx.ones(shape))
    steps = {event["name"] for event in events if event["type"] == "primitive"}
    assert steps <= {"AsStrided", "Flatten", "Reshape"}  # each of which makes a view
    assert launcher.in_device_space(mx.ones(shape), None).size >= launcher.FEWEST_DEVICE_ELEMENTS


@pytest.mark.parametrize("view", [slice(3), slice(-3, None), slice(None, None, -3)])
def test_a_small_operand_may_be_a_view(kernels, view):
    x, lengths = mx.random.normal((3, 9, 8), key=mx.random.key(0)), mx.arange(1, 10)[view]
    with mlxpool.use_backend("mlx"):
        wanted = mlxpool.masked_pool(x, lengths=lengths)
    with launches(kernels) as ran:
        assert_close(mlxpool.masked_pool(x, lengths=lengths), wanted)
    assert ran


@pytest.mark.emulated
def test_the_emulator_refuses_a_read_of_the_overhang():
    kernel = emulator.metal_kernel("beyond", ["x"], ["y"], "y[0] = x[7];")
    last = launcher.in_device_space(mx.arange(2.0**14)[-2:], None)
    one = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1)}
    mx.clear_cache()  # or MLX could reuse a larger allocation
    with pytest.raises(RuntimeError, match="out of bounds"):
        mx.eval(kernel(inputs=[last], output_shapes=[(1,)], output_dtypes=[mx.float32], **one))

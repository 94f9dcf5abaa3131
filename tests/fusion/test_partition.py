"""What becomes one kernel, and that the cut graph keeps its values and gradients."""

import itertools
import random
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlxpool
from mlxpool import avg_pool2d, global_avg_pool, global_max_pool, max_pool2d
from mlxpool.fusion.patterns import find_sweeps
from mlxpool.runtime import backends
from mlxpool.tools.cases.fused import BLOCKS
from tests.comparing import assert_close
from tests.fusion.programs import assert_same, values

pytestmark = pytest.mark.usefixtures("uncompiled")

X, CHANNELS = (2, 9, 8, 8), (8,)


def arrays(*shapes, dtype=mx.float32):
    rng = random.Random(1)
    return [values(rng, shape, dtype) for shape in shapes]


def summary(explanation):
    return [" ".join(kernel.steps) for kernel in explanation.kernels]


def left_out(explanation):
    return [each.step for each in explanation.left_out]


@pytest.mark.parametrize(
    ("name", "kernels", "rest"),
    [
        ("bn-relu-max", 1, []),
        ("silu-global", 1, []),
        ("sppf", 1, []),
        ("peaks", 1, []),
        ("poolformer", 1, []),
        ("gem", 1, []),
        ("masked-mean", 2, []),
        ("mean-std", 1, ["Concatenate"]),
        ("stem-conv7", 1, ["Convolution"]),
        ("vgg-conv3", 1, ["Convolution"]),
        ("mel-conv3", 1, []),
        ("dense-conv1-avg", 1, ["Convolution"]),
    ],
)
def test_the_benchmark_blocks(name, kernels, rest, rehearsal):
    case = BLOCKS[name].make(BLOCKS[name].batch, "channels_last")
    explanation = mlxpool.explain(case.function, *case.applied(mx.float16).operands)
    assert (len(explanation.kernels), left_out(explanation)) == (kernels, rest)


def spp(x):
    return mx.concatenate([*(max_pool2d(x, k, 1, k // 2) for k in (7, 3, 5)), x], -1)


def normed(x, weight, axes=(0, 1, 2)):
    centred = x - x.mean(axes, keepdims=True)
    return centred * mx.rsqrt(x.var(axes, keepdims=True) + 1e-5) * weight


def transposed_mean(x, scale):
    return (x.transpose(0, 3, 1, 2) * scale[:, None, None]).mean((2, 3))


CASES = {
    "average and max": (
        lambda x: global_avg_pool(x) + global_max_pool(x),
        [X],
        ["Sum Max Divide Add"],
    ),
    "mean and variance": (lambda x: (x.mean((1, 2)), x.var((1, 2))), [X], ["Sum Deviation"]),
    "mean and deviation": (
        lambda x: x.mean(1) * x.std(1),
        [X],
        ["Sum Deviation Multiply Multiply Sqrt Multiply"],
    ),
    "spelled-out variance": (
        lambda x: ((x - global_avg_pool(x)) ** 2).mean((1, 2)),
        [X],
        ["Deviation Multiply"],
    ),
    "another centre is no variance": (
        lambda x: mx.square(x - 0.99 * x.mean((1, 2), keepdims=True)).sum((1, 2)),
        [X],
        ["Sum Multiply Multiply", "Subtract Square Sum"],
    ),
    "across channels": (
        lambda x: mx.concatenate([x.mean(-1, keepdims=True), x.max(-1, keepdims=True)], -1),
        [X],
        ["Sum Max Multiply"],
    ),
    "through a transpose": (transposed_mean, [X, CHANNELS], ["Multiply Sum Multiply"]),
    "through a reshape": (
        lambda x, s: max_pool2d((x * s).reshape(2, 9, 16, 4), 2),
        [X, CHANNELS],
        ["Multiply max pool"],
    ),
    "planes that are no whole vectors": (
        lambda x: nn.relu(x).mean((2, 3)),
        [(2, 4, 7, 7)],
        ["Maximum avg pool Multiply"],
    ),
    "channels first, over channels-last memory": (
        lambda x: max_pool2d(-x.transpose(0, 3, 1, 2), 3, 2, 1, layout="channels_first"),
        [X],
        ["Negative max pool"],
    ),
    "channels last, over channels-first memory": (
        lambda x, s: nn.relu(max_pool2d(x.transpose(0, 2, 3, 1) * s, 2) + s),
        [(2, 8, 9, 6), CHANNELS],
        ["Multiply max pool Add Maximum"],
    ),
    "a pyramid of a transposed array": (
        lambda x: spp(x.transpose(0, 2, 3, 1)),
        [X],
        ["max pool max pool max pool Concatenate"],
    ),
    "a slice, and weights": (
        lambda x, s: max_pool2d(x[:, 1:, :, 8:] * mx.sqrt(mx.abs(s) + 1), 2),
        [(2, 9, 8, 16), CHANNELS],
        ["Abs Add Sqrt Multiply max pool"],
    ),
    "squeeze and excite": (
        lambda x: (y := nn.silu(x)) * mx.sigmoid(global_avg_pool(y)),
        [X],
        ["Sigmoid Multiply Sum Divide Sigmoid", "Sigmoid Multiply Multiply"],
    ),
    "a norm, and a residual": (
        lambda x, w, y: nn.relu(normed(x, w) + y),
        [X, CHANNELS, X],
        ["Sum Deviation Multiply Multiply Add Rsqrt", "Subtract Multiply Multiply Add Maximum"],
    ),
    "a norm of channels-first groups": (
        lambda x: normed(x.reshape(2, 3, -1), 2, 2).reshape(X) + 1,
        [X],
        ["Sum Deviation Multiply Multiply Add Rsqrt", "Subtract Multiply Multiply Add"],
    ),
    "residual": (
        lambda x, y: nn.relu(avg_pool2d(x, 3, 1, 1) + y),
        [X, X],
        ["avg pool Add Maximum"],
    ),
    "two pools": (
        lambda x: max_pool2d(mx.abs(avg_pool2d(-x, 2, 1)), 2),
        [X],
        ["Negative avg pool Abs", "max pool"],
    ),
    "two sliding pools summed": (
        lambda x: max_pool2d(x, 2) + avg_pool2d(x, 2),
        [X],
        ["max pool and avg pool Add"],
    ),
    "a morphological gradient": (
        lambda x: max_pool2d(y := nn.relu(x), 3, 1, 1) + max_pool2d(-y, 3, 1, 1),
        [X],
        ["Maximum max pool and min pool Negative Add"],
    ),
    "a learned mix of two pools": (
        lambda x, a: a * nn.AvgPool2d(3, 2, 1)(x) + (1 - a) * nn.MaxPool2d(3, 2, 1)(x),
        [X, CHANNELS],
        ["max pool and avg pool Multiply Subtract Multiply Add"],
    ),
    "two pools, of which one is also returned": (
        lambda x: (y := avg_pool2d(x, 2), y + max_pool2d(x, 2)),
        [X],
        ["avg pool", "max pool Add"],
    ),
    "two pools with other windows": (
        lambda x: max_pool2d(x, 3, 1, 1) - avg_pool2d(x, 5, 1, 2),
        [X],
        ["avg pool", "max pool Subtract"],
    ),
    "a middle value returned": (lambda x: (y := nn.relu(x), max_pool2d(y, 2)), [X], ["max pool"]),
    "indices": (
        lambda x: max_pool2d(-x, 2, return_indices=True),
        [X],
        ["Negative max indices"],
    ),
    "lp": (lambda x: mlxpool.lp_pool2d(mx.abs(x) + 1, 3, 2) * 2, [X], ["Abs Add lp pool Multiply"]),
    "spp": (spp, [X], ["max pool max pool max pool Concatenate"]),
    "layers of mlx.nn": (
        lambda x: nn.MaxPool2d(2)(nn.relu(x)) + nn.AvgPool2d(2)(x),
        [X],
        ["avg pool", "Maximum max pool Add"],
    ),
    "depthwise": (
        lambda x, w, b: avg_pool2d(nn.relu6(mx.conv2d(x, w, 1, 1, groups=8) + b), 2),
        [X, (8, 3, 3, 1), CHANNELS],
        ["Convolution Add Maximum Minimum avg pool"],
    ),
    "one axis": (
        lambda x, w: mlxpool.max_pool1d(mx.conv1d(x, w, 2, 1, 2), 3, 2, 1),
        [(2, 31, 1), (8, 5, 1)],
        ["Convolution max pool"],
    ),
    "a convolution that is also returned": (
        lambda x, w: (y := mx.conv2d(x, w), max_pool2d(nn.relu(y), 2)),
        [(2, 9, 8, 1), (8, 3, 3, 1)],
        ["Maximum max pool"],
    ),
    "1x1 convolution with a bias": (
        lambda x, w, b: avg_pool2d(mx.conv2d(nn.relu(x), w) + b, 2),
        [X, (4, 1, 1, 8), (4,)],
        ["Maximum avg pool"],
    ),
    "1x1 convolution and a padded pool": (
        lambda x, w, b: avg_pool2d(mx.conv2d(x, w) + b, 3, 2, 1),
        [(2, 5, 5, 128), (4, 1, 1, 128), (4,)],
        ["Add avg pool"],
    ),
    "a broadcast input": (
        lambda s: avg_pool2d(mx.broadcast_to(s, X) * 2, 3, 1, 1) + 1,
        [CHANNELS],
        ["avg pool Add"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_kernels(name, rehearsal):
    function, shapes, kernels = CASES[name]
    assert summary(assert_same(function, arrays(*shapes))) == kernels


def batch_norm(x, mean, variance):
    return nn.relu((x - mean) * mx.rsqrt(mx.abs(variance) + 1))


def test_weights_reach_a_kernel_with_no_primitive_on_the_way(rehearsal):
    fused = mlxpool.fuse(lambda *given: max_pool2d(batch_norm(*given), 2))
    plan = fused.plan(tuple(arrays(X, CHANNELS, CHANNELS)), {}, backends.choose())
    assert {node.primitive for node in plan.traced.program.replay.nodes} == {"Input", "Pool"}


def test_a_small_value_that_is_compared_twice_is_computed_once(rehearsal):
    def function(x, variance):
        scale = mx.rsqrt(mx.abs(variance) + 1)
        return max_pool2d(x * (x > scale), 2), x[0, 0, 0] == scale

    explanation = assert_same(function, arrays(X, CHANNELS))
    assert "Rsqrt" in left_out(explanation) and "Rsqrt" not in explanation.kernels[0].steps


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("large", [False, True])
def test_weights_over_a_large_array_are_swept(large, pooled, rehearsal, monkeypatch):
    monkeypatch.setattr(find_sweeps, "LARGE_JOB_BYTES", 2**10 if large else 2**20)

    def function(x, mean, variance, weight):
        y = mx.conv2d(batch_norm(x, mean, variance), weight)
        return max_pool2d(y, 2) if pooled else y

    # A program is kept for as long as its graph, so each case has a graph of its own.
    operands = arrays(X, CHANNELS, CHANNELS, (4 + large, 3, 3, 8))
    assert_same(function, operands)
    assert ("Sweep" in rehearsal) == (large and pooled)


VIEWED = {
    "channels": (lambda x: max_pool2d(x[..., 8:], 2), True),
    "a crop with steps": (lambda x: avg_pool2d(x[:, 1:-1, ::2], 3, 1, 1), True),
    "a gate": (lambda x: max_pool2d(x[..., :8] * mx.sigmoid(x[..., 8:]), 2), True),
    "a residual": (lambda x: avg_pool2d(x[..., :8], 3, 1, 1) + x[..., 8:], True),
    "tokens": (lambda x: x[:, 1:].mean((1, 2)), True),
    "a global pool": (lambda x: global_max_pool(x[:, 1:, 2:]), True),
    "a resize": (lambda x: mlxpool.interpolate(x[..., 8:], (5, 4), mode="linear"), True),
    "a pyramid": (lambda x: spp(x[..., 8:]), True),
    "few channels": (lambda x: max_pool2d(x[..., :3], 2), False),
    "reversed": (lambda x: max_pool2d(x[:, ::-1], 2), False),
}


@pytest.mark.parametrize("name", VIEWED)
def test_a_slice_is_not_copied(name, rehearsal):
    function, is_in_place = VIEWED[name]
    assert ("Slice" not in left_out(assert_same(function, arrays((2, 9, 8, 16))))) == is_in_place


@pytest.mark.parametrize("order", [*itertools.permutations(range(4))], ids=str)
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_a_transpose_is_not_copied(order, layout, rehearsal):
    def function(x):
        x = x.transpose(order)
        values, indices = max_pool2d(x, 3, 2, 1, return_indices=True, layout=layout)
        return avg_pool2d(x, 3, 1, 1, layout=layout) - x, values, indices

    operands = arrays((5, 6, 7, 8))
    assert_same(function, operands)
    plan = mlxpool.fuse(function).plan(tuple(operands), {}, backends.choose())
    pools = [node for node in plan.traced.program.replay.nodes if node.primitive == "Pool"]
    down, across = order[1:3] if layout == "channels_last" else order[2:]
    is_copied = any(x.primitive == "Transpose" for node in pools for x in node.inputs)
    assert is_copied == (across != down + 1)


def test_more_operands_than_a_kernel_can_bind(rehearsal):
    def function(*xs):
        return sum(xs[20:], max_pool2d(sum(xs[:20]), 3, 1, 1)), sum(xs).mean(1)

    explanation = assert_same(function, arrays(*[X] * 40))
    assert "no room" in str(explanation)


def test_a_long_chain_of_steps(rehearsal):
    def function(x):
        for _ in range(300):
            x = mx.abs(x - 0.25)
        return max_pool2d(x, 2)

    assert 50 < len(assert_same(function, arrays(X)).kernels[0].steps) < 100


def test_an_unused_result_does_not_spoil_the_gradient(rehearsal):
    fused = mlxpool.fuse(lambda x: (x.mean(1), x.std(1)))
    gradient = mx.grad(lambda x: fused(x)[0].sum())(mx.ones((2, 4, 8)))
    assert_close(gradient, mx.full((2, 4, 8), 0.25))


# At zero, each has an infinite slope that the gradient of its first result does not pass.
STEEP = {
    "a stored root": lambda x: (x.mean(1), (root := mx.sqrt(x)).max(1), root),
    "a stored term": lambda x: (y := x * 2, mx.sqrt(y).mean(1), y.mean(1)),
    "a deviation of a stored term": lambda x: (y := x * 2, y.std(1)),
    "a stopped deviation": lambda x: (x.mean(1) + mx.stop_gradient(x.std(1) @ mx.eye(8)),),
    "a stopped scaling": lambda x: (x + mx.stop_gradient(x / (x.std(1, keepdims=True) + 1)),),
    "a stopped load": lambda x: (avg_pool2d(x + mx.stop_gradient(root := mx.sqrt(x)), 2), root),
}


@pytest.mark.usefixtures("saving")
@pytest.mark.parametrize("name", STEEP)
def test_work_that_a_gradient_does_not_pass_does_not_spoil_it(name, rehearsal):
    def gradient(function):
        return mx.grad(lambda x: function(x)[0].sum())(mx.zeros(X))

    expected = gradient(STEEP[name])
    assert mx.isfinite(expected).all().item()
    assert_close(gradient(mlxpool.fuse(STEEP[name])), expected)
    assert {"Sweep", "Transformed", "Sharing"} & {*rehearsal}


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16], ids=str)
def test_a_residual_stream_is_not_added_up_again_in_each_kernel(dtype, rehearsal):
    def layers(x, weight):
        for _ in range(6):
            wide = x.astype(mx.float32)
            normed = (wide - wide.mean(-1, keepdims=True)) * mx.rsqrt(wide.var(-1, True) + 1)
            x = x + normed.astype(dtype) @ weight
        return x

    explanation = mlxpool.explain(mlxpool.fuse(layers), *arrays(X, (8, 8), dtype=dtype))
    assert max(kernel.steps.count("Add") for kernel in explanation.kernels) <= 2


def test_a_mean_that_was_widened_does_not_overflow_in_its_variance(rehearsal):
    def spread(x):
        return mx.square(x - x.astype(mx.float32).mean(1, keepdims=True).astype(x.dtype)).sum(1)

    (x,) = arrays((1, 256, 2), dtype=mx.float16)
    assert assert_same(spread, [x + 400]).kernels


@pytest.mark.usefixtures("saving")
def test_batch_norm_trains_in_four_sweeps(rehearsal):
    layers = mlxpool.fuse(nn.Sequential(nn.BatchNorm(8), nn.ReLU()))
    (x,) = arrays(X)

    def step(x, weight, bias):
        layers.layers[0].update({"weight": weight, "bias": bias})
        return layers(x)

    mx.vjp(step, [x, *arrays(CHANNELS, CHANNELS)], [x])
    assert rehearsal == ["PassingOn", *["Sweep"] * 3]


@pytest.mark.usefixtures("saving")
@pytest.mark.parametrize("ties", ["first", "split"])
def test_the_gradient_of_a_pyramid(ties, rehearsal):
    def pyramid(x, scale):
        parts = [nn.silu(x * scale)]
        for _ in range(3):
            parts.append(max_pool2d(parts[-1], 5, 1, 2, ties=ties))
        return mx.concatenate(parts, -1)

    assert_same(pyramid, arrays(X, CHANNELS))
    assert ("ChainRoutes" in rehearsal) == (ties == "first")
    assert rehearsal[-1] == "Sweep"


def test_an_input_is_not_copied_to_find_its_ties(rehearsal):
    fused = mlxpool.fuse(lambda x: max_pool2d(x, 2, ties="split") * 2)
    mx.grad(lambda x: fused(x).sum())(*arrays(X))
    assert "Transformed" in rehearsal and "Sweep" not in rehearsal


@pytest.mark.usefixtures("saving")
def test_the_backward_pass_is_fused(rehearsal):
    fused = mlxpool.fuse(BLOCKS["bn-relu-max"].peer)
    operands = arrays(X, CHANNELS, CHANNELS)
    gradient = mx.grad(lambda *given: fused(*given).sum(), (0, 1, 2))
    gradient(*operands)
    rehearsal.clear()
    gradient(*operands)
    assert rehearsal == ["Transformed", "ToWinners", "Sweep"]


@pytest.mark.usefixtures("saving")
@pytest.mark.parametrize(
    "name",
    [
        "average and max",
        "residual",
        "spp",
        "a morphological gradient",
        "channels last, over channels-first memory",
        "a slice, and weights",
        "mean and deviation",
        "two pools",
        "a norm, and a residual",
    ],
)
def test_transforms(name, rehearsal):
    function, shapes, _ = CASES[name]
    x, *rest = arrays(*shapes)
    batch = mx.stack([x, x * 0.5 + 1, -x])

    def transformed(f):
        def loss(x):
            return mx.square(f(x, *rest)).sum()

        return [
            mx.vmap(lambda x: f(x, *rest))(batch),
            mx.vmap(mx.grad(loss))(batch),
            mx.jvp(lambda x: f(x, *rest), [x], [batch[1]])[1][0],
            mx.grad(lambda x: mx.square(mx.grad(loss)(x)).sum())(x),
        ]

    for pair in zip(transformed(mlxpool.fuse(function)), transformed(function), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("reduce", [mx.max, mx.min])
def test_the_tangent_of_a_narrow_reduction_at_ties(reduce, rehearsal, uncompiled):
    x, tangent = mx.ones((1, 1, 3, 1)), mx.arange(3.0).reshape(1, 1, 3, 1)
    function = partial(reduce, axis=2)
    fused, plain = (mx.jvp(f, [x], [tangent])[1][0] for f in (mlxpool.fuse(function), function))
    assert fused.item() == plain.item() and rehearsal

"""What published files hold, each in a small graph of its own."""

import tracemalloc

import mlx.core as mx
import numpy as np
import pytest
from onnx import TensorProto

from mlxpool.onnx import load
from mlxpool.onnx.passes import budget
from mlxpool.tools.onnx.crosscheck import run_onnxruntime

from ..support import (
    assert_matches_onnxruntime,
    assert_outputs,
    floats,
    ints,
    make_model,
    node,
    noise,
)


def steps(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(np.uint8)


@pytest.mark.parametrize("one", [(), (1,)])
@pytest.mark.parametrize("b", [(300,), (300, 2), (2, 300, 2)])
@pytest.mark.parametrize("a", [(300,), (3, 300), (2, 3, 300)])
def test_integer_products_of_every_rank(a, b, one):
    inputs = {"a": steps(*a), "b": steps(*b)}
    constants = {"z": np.full(one, 120, np.uint8), "s": np.full(one, 0.0013, np.float32)}
    nodes = [node("MatMulInteger", "a,b,z,z"), node("QLinearMatMul", "a,s,z,b,s,z,s,z", "q")]
    assert_matches_onnxruntime(make_model(nodes, inputs, constants, "y,q"), inputs)


def test_equal_nodes_on_one_input_compile():
    """As the query, key and value of a quantised transformer do."""
    inputs = {"a": steps(2, 300), "z": np.array(3, np.uint8)}
    nodes = [node("MatMulInteger", f"a,{name}_weight,z", name) for name in "qk"]
    proto = make_model(nodes, inputs, {"q_weight": steps(300, 2), "k_weight": steps(300, 3)}, "q,k")
    outputs = mx.compile(load(proto))(*map(mx.array, inputs.values()))
    assert_outputs(outputs, run_onnxruntime(proto, inputs))


def test_the_phase_of_an_empty_bin_is_not_nan():
    x = np.concatenate([np.full(20, -0.098, np.float32), noise(20)])[None]
    nodes = [
        node("STFT", "x,size,,size", "spectrum"),
        node("Transpose", "spectrum", "bins", perm=[0, 2, 1, 3]),
        node("Gather", "bins,zero", "real", axis=3),
        node("Gather", "bins,one", "imaginary", axis=3),
        node("Div", "imaginary,real", "slope"),
        node("Atan", "slope"),
    ]
    proto = make_model(nodes, {"x": x}, {"size": np.array(20), "zero": 0, "one": 1})
    [y], [expected] = load(proto)(x), run_onnxruntime(proto, {"x": x})
    assert np.isfinite(expected).all() and np.isfinite(y).all()
    assert_outputs([y[..., 1]], [expected[..., 1]], atol=1e-4)


def test_any_other_zero_over_zero_is_nan():
    proto = make_model([node("Div", "x,x", "a"), node("Atan", "a")], {"x": floats(0, 1)})
    assert_matches_onnxruntime(proto, {"x": floats(0, 1)})


def embedding(ids):
    return make_model([node("Gather", "table,x")], {"x": ids}, {"table": noise(9, 2)})


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32"])
def test_any_integer_type_that_fits(dtype):
    ids = ints(3, 0, 8)[None]
    model, expected = load(embedding(ids)), run_onnxruntime(embedding(ids), {"x": ids})
    assert_outputs(model(ids.astype(dtype)), expected)
    assert_outputs(model(mx.array(ids.astype(dtype))), expected)


def test_the_model_computes_in_the_declared_type():
    model = load(make_model([node("Mul", "x,x")], {"x": ints(0)}))
    assert_outputs(model(mx.array([10**6])), [ints(10**12)])


def test_a_wider_type_goes_by_its_values_if_the_host_has_them():
    model = load(embedding(np.zeros(1, np.int32)))
    assert_outputs(model(ints(3)), [noise(9, 2)[3:4]])
    for x in (ints(2**31), mx.array(ints(3)), np.array([True]), floats(3)):
        with pytest.raises(TypeError, match="but the model takes int32"):
            model(x)


DRAWS = {
    "RandomNormal": ("", {"shape": [200, 50], "mean": 3.0, "scale": 2.0}),
    "RandomNormalLike": ("x", {"dtype": TensorProto.FLOAT, "mean": -1.0}),
    "RandomUniform": ("", {"shape": [200, 50], "low": -2.0, "high": 6.0}),
    "RandomUniformLike": ("x", {}),
    "Multinomial": ("x", {"sample_size": 50}),
}


@pytest.mark.parametrize("op_type", DRAWS)
def test_random_numbers_are_distributed_as_onnxruntimes(op_type):
    (inputs, attributes), x = DRAWS[op_type], np.tile(np.linspace(0, 0.9, 50, dtype="f"), (200, 1))

    def drawing(**seed):
        return make_model([node(op_type, inputs, **attributes, **seed)], {"x": x})

    mx.random.seed(0)
    model = load(drawing())
    y, [expected] = np.array(model(x)[0]), run_onnxruntime(drawing(), {"x": x})
    assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
    for statistic in (np.mean, np.std):
        assert statistic(y) == pytest.approx(statistic(expected), abs=float(expected.std()) / 20)
    assert not np.array_equal(model(x)[0], y)
    mx.random.seed(0)
    assert np.array_equal(model(x)[0], y)
    first, again, other = (load(drawing(seed=seed))(x)[0] for seed in (1.0, 1.0, 1.5))
    assert mx.array_equal(first, again) and not mx.array_equal(first, other)


def test_bernoulli_gives_1_with_the_probability():
    """As ONNX words it, and as PyTorch does. onnxruntime gives 0 with it."""
    x = np.tile(floats(0, 0.2, 1), (2000, 1))
    [y] = load(make_model([node("Bernoulli", "x", dtype=TensorProto.INT32, seed=1.0)], {"x": x}))(x)
    assert y.dtype == mx.int32
    np.testing.assert_allclose(y.mean(0), x[0], atol=0.03)


SIDE = 10**6
HUGE = {
    "ConstantOfShape": [node("ConstantOfShape", "square", "big")],
    "Expand": [node("Expand", "cell,square", "big")],
    "Tile": [node("Tile", "cell,square", "big")],
    "Range": [node("Range", "zero,many,one", "big")],
    "Add": [
        node("ConstantOfShape", "row", "a"),
        node("Transpose", "a", "b"),
        node("Add", "a,b", "big"),
    ],
    "Gather": [
        node("ConstantOfShape", "row", "a"),
        node("Cast", "a", "b", to=TensorProto.INT64),
        node("Gather", "a,b", "big"),
    ],
}


def peak_while(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("op_type", HUGE)
def test_a_constant_beyond_the_limit_is_refused(op_type):
    constants = {"square": ints(SIDE, SIDE), "row": ints(1, SIDE), "cell": noise(1, 1)}
    constants |= {"zero": 0, "one": 1, "many": SIDE**2}
    proto = make_model([*HUGE[op_type], node("Add", "x,big")], {"x": floats(1)}, constants)
    with pytest.raises(ValueError, match=f"{op_type} node 'big' would compute 1,000,000,000,000"):
        load(proto)


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Pad", "x,pads")],
        [node("Shape", "x", "a"), node("Mul", "a,square", "b"), node("ConstantOfShape", "b")],
    ],
)
def test_a_result_beyond_any_memory_is_refused_in_the_call(nodes):
    constants = {"square": ints(SIDE, SIDE), "pads": ints(0, 0, SIDE, SIDE)}
    model = load(make_model(nodes, {"x": noise(1, 1)}, constants))
    with pytest.raises(ValueError, match=r"node 'y'.* too large for any memory"):
        model(noise(1, 1))


def test_the_budget_counts_every_axis(monkeypatch):
    empty = make_model([node("ConstantOfShape", "shape")], {}, {"shape": ints(2**40, 0)})
    with pytest.raises(ValueError, match="would compute"):
        load(empty)
    monkeypatch.setattr(budget, "FREE_VALUES", 0)
    model = load(make_model([node("NonZero", "c")], {}, {"c": np.ones([2] * 9, bool)}))
    assert [each.kind for each in model.blueprint.nodes] == ["NonZero"]


def test_what_the_budget_does_not_cover_is_left_to_the_call(monkeypatch):
    monkeypatch.setattr(budget, "FREE_VALUES", 1000)
    nodes = [node("Concat", f"c{n},c{n}", f"c{n + 1}", axis=0) for n in range(20)]
    nodes += [node("ReduceMax", "c20", "most"), node("Add", "x,most")]
    proto = make_model(nodes, {"x": floats(1)}, {"c0": floats(1, 2)})
    load(proto)
    assert peak_while(lambda: load(proto)) < 2**20
    assert_matches_onnxruntime(proto, {"x": floats(1)})


def test_loading_does_not_run_the_graph_at_its_declared_size():
    nodes = [node("Resize", "x,,,sizes", "big", mode="linear"), node("Shape", "big")]
    proto = make_model(nodes, {"x": noise(1, 1, 2, 2)}, {"sizes": ints(1, 1, 1000, 1000)})
    assert peak_while(lambda: load(proto)) < 2**20

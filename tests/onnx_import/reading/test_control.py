"""The order of nodes, and Loop as onnxruntime runs it."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from mlxpool.onnx import load
from mlxpool.tools.onnx.crosscheck import run_onnxruntime

from ..support import (
    assert_matches_onnxruntime,
    assert_outputs,
    floats,
    make_model,
    node,
    small_cnn,
)
from .test_loading import X as IMAGE
from .test_loading import branch, with_functions

X = floats(1, 2)
declare = helper.make_tensor_value_info


def reverse(body):
    nodes = list(body.node)[::-1]
    del body.node[:]
    body.node.extend(nodes)


def test_nodes_may_come_in_any_order():
    proto, x = small_cnn()
    keys = list(load(proto).weights)
    reverse(proto.graph)
    before = proto.SerializeToString()
    assert list(assert_matches_onnxruntime(proto, {"x": x}).weights) == keys
    assert proto.SerializeToString() == before


def test_so_may_those_of_subgraphs_and_functions():
    inner = branch([node("Neg", "late", "minus"), node("Exp", "minus", "result")])
    reverse(inner)
    nodes = [node("If", "flag", then_branch=inner, else_branch=inner), node("Abs", "x", "late")]
    proto = make_model(nodes, {"x": X}, {"flag": np.bool_(True)})
    assert_outputs(load(proto)(X), [np.exp(-X)])
    proto = with_functions()
    reverse(proto.functions[1])
    assert_outputs(load(proto)(IMAGE), run_onnxruntime(with_functions(), {"x": IMAGE}))


def test_a_long_chain_is_sorted_without_recursion():
    nodes = [node("Identity", f"x{n}", f"x{n + 1}") for n in reversed(range(1500))]
    assert_outputs(load(make_model(nodes, {"x0": X}, outputs="x1500"))(X), [X])


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Add", "x,y")],
        [node("Relu", "b"), node("Add", "x,b", "a"), node("Neg", "a", "b")],
        [node("If", "x", then_branch=branch([node("Neg", "y", "a")]))],
    ],
)
def test_a_cycle_is_refused(nodes):
    with pytest.raises(ValueError, match=r"has a cycle: \w+ node '\w' depends on its own output"):
        load(make_model(nodes, {"x": X}))


def doubling(inputs, given, step=(TensorProto.FLOAT, [2]), rank=0, stops=True):
    """Doubles `x` until its sum passes 20. It scans that, and the trip's number."""
    nodes = [
        node("Add", "value,value", "next"),
        node("ReduceSum", "next", "sum", keepdims=rank),
        node("Less", "sum,most", "still") if stops else node("Identity", "going", "still"),
        node("Identity", "next", "seen"),
        node("Identity", "trip", "number"),
    ]
    shape, value = [1] * rank, step[1] if step else [2]
    body = helper.make_graph(
        nodes,
        "body",
        [
            declare("trip", TensorProto.INT64, shape),
            declare("going", TensorProto.BOOL, shape),
            declare("value", TensorProto.FLOAT, value),
        ],
        [
            declare("still", TensorProto.BOOL, shape),
            declare("next", TensorProto.FLOAT, value),
            declare("seen", *step) if step else helper.make_empty_tensor_value_info("seen"),
            declare("number", TensorProto.INT64, shape),
        ],
    )
    loop = node("Loop", inputs, "y,all,numbers", body=body)
    return make_model([loop], {"x": X, **given}, {"most": np.float32(20)}, "y,all,numbers")


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("trips", [None, -1, 0, 2, 9])
@pytest.mark.parametrize("go", [None, False, True])
def test_every_way_to_stop(trips, go, rank):
    given = {"trips": trips, "go": go}
    inputs = ",".join([*(name * (x is not None) for name, x in given.items()), "x"])
    given = {name: np.full([1] * rank, x) for name, x in given.items() if x is not None}
    assert_matches_onnxruntime(doubling(inputs, given, rank=rank), {"x": X, **given})


@pytest.mark.parametrize("step", [None, (TensorProto.FLOAT, ["n"]), (TensorProto.FLOAT, None)])
def test_a_scan_output_with_no_trip_has_the_shape_that_can_be_inferred(step):
    given = {"trips": np.array(0)}
    assert_matches_onnxruntime(doubling("trips,,x", given, step), {"x": X, **given})


@pytest.mark.parametrize("inputs", [",,x", ",go,x"])
def test_a_loop_that_cannot_stop_is_refused(inputs):
    with pytest.raises(ValueError, match="never ends"):
        load(doubling(inputs, {"go": np.array(True)}, stops=False))(X, np.array(True))


def test_a_count_of_trips_that_depends_on_data_is_not_folded():
    proto = doubling("trips,go,x", {})
    body = proto.graph.node[0].attribute[0].g
    body.input.append(declare("count", TensorProto.INT64, []))
    body.node.append(node("Add", "count,one", "counted"))
    body.output.insert(2, declare("counted", TensorProto.INT64, []))
    del body.output[3:]
    nodes = [
        node("Loop", "trips,go,x,none", "last,total", body=body),
        node("Shape", "x", "shape"),
        node("Mul", "total,shape"),
    ]
    constants = {"trips": np.array(50), "go": np.array(True), "most": np.float32(20)}
    constants |= {"one": np.array(1), "none": np.array(0)}
    assert_matches_onnxruntime(make_model(nodes, {"x": X}, constants), {"x": X})

"""The matcher that every rewrite goes through."""

import numpy as np
import pytest

from mlxpool.onnx import CONVERTERS, Converter, load
from mlxpool.onnx.passes.patterns import Op, rewrite
from mlxpool.onnx.reading.parsing import parse_graph

from ..support import assert_matches_onnxruntime, ints, make_model, node, noise

NODES = [
    node("Flatten", "x", "flat"),
    node("Neg", "flat", "minus"),
    node("Split", "minus,sizes", "left,right"),
    node("Add", "right,right", "twice"),
    node("Sum", "twice,flat,two"),
]
PROTO = make_model(NODES, {"x": noise(2, 3)}, {"sizes": ints(1, 1), "two": np.float32(2)})


def matches(pattern):
    found = []
    rewrite(pattern)(lambda match: found.append(match) or {})(parse_graph(PROTO))
    return found


@pytest.mark.parametrize(
    ("fitting", "other"),
    [
        (Op("Sum", "a", "b", "c"), Op("Sum", "a", "b")),
        (Op("Sum", "a", ...), Op("Sum", "a", "b", "c", "d", ...)),
        (Op("Add", "a", "a"), Op("Sum", "a", "a", ...)),
        (Op("Sum", "a", "b", 2), Op("Sum", "a", "b", [2])),
        (Op("Split", "a", [1, 1]), Op("Split", [1, 1], "a")),
        (Op("Flatten", "a", axis=1), Op("Flatten", "a", axis=0)),
        (Op("Add", Op("Split", ..., output=1), ...), Op("Add", Op("Split", ...), ...)),
        (
            Op("Split", Op("Neg", ..., private=True), ...),
            Op("Neg", Op("Flatten", ..., private=True)),
        ),
        (Op("Neg", (Op("Abs", ...), Op("Flatten", ...))), Op("Neg", (Op("Abs", ...), 0))),
    ],
)
def test_what_a_pattern_asks_for(fitting, other):
    assert len(matches(fitting)) == 1 and not matches(other)


def test_an_alternative_that_fails_names_nothing():
    [match] = matches(Op("Add", (Op("Split", "lost", [9], output=1), "kept"), ...))
    assert (match.kept, match.last.op_type) == ("right", "Add") and not hasattr(match, "lost")


def test_a_users_converter_is_left_alone(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Neg", Converter("Neg", lambda x: x))
    assert not matches(Op("Neg", "a")) and matches(Op("Neg", "a", replaced_too=True))


def test_batch_norms_in_a_row_all_fold():
    norms = [node("BatchNormalization", f"{x},v,v,v,v", y) for x, y in ("ab", "by")]
    inputs, constants = {"x": noise(1, 2, 3)}, {"w": noise(2, 2, 1), "v": 1 + noise(2) ** 2}
    proto = make_model([node("Conv", "x,w", "a"), *norms], inputs, constants)
    assert_matches_onnxruntime(proto, inputs)
    assert [each.op_type for each in load(proto).blueprint.nodes] == ["Conv"]

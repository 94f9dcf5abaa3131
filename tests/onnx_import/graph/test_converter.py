"""A converter's signature says which attributes a node may have, also where ops share them."""

import mlx.core as mx
import pytest

from mlxpool.onnx import CONVERTERS

X = mx.ones((1, 1, 2, 2))


@pytest.mark.parametrize(
    "op_type",
    ["Conv", "Constant", "LpPool", "QuantizeLinear", "RandomNormalLike", "com.microsoft.FusedConv"],
)
def test_an_unknown_attribute_is_refused(op_type):
    with pytest.raises(ValueError, match="attribute 'colour' is not supported"):
        CONVERTERS[op_type](colour=1)


def test_a_shared_attribute_is_required_as_an_ops_own_is():
    with pytest.raises(ValueError, match="'kernel_shape' is missing"):
        CONVERTERS["AveragePool"](X, strides=[1, 1])


def test_an_op_has_no_attribute_of_its_sibling():
    with pytest.raises(ValueError, match="attribute 'shape' is not supported"):
        CONVERTERS["RandomUniformLike"](X, shape=[1])

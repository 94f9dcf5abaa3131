"""Models that store their weights in each of the ways that folding has to respect."""

import numpy as np
from onnx import TensorProto, numpy_helper

from .support import ints, make_model, node, noise, small_cnn

ROWS, IMAGES = noise(2, 4), noise(1, 2, 4, 4)
NORM = {
    "scale": noise(2, seed=1),
    "shift": noise(2, seed=2),
    "mean": noise(2, seed=3),
    "variance": 1 + noise(2, seed=4) ** 2,
}


def used_twice(*forming, **constants):
    """`x @ w @ other`, where the given nodes make `other` from `w`."""
    nodes = [*forming, node("MatMul", "x,w", "h"), node("MatMul", "h,other")]
    return make_model(nodes, {"x": ROWS}, {"w": noise(4, 4), **constants}), ROWS


def only_in_derived_forms():
    nodes = [
        node("Constant", "", "w", value=numpy_helper.from_array(noise(4, 4))),
        node("Transpose", "w", "first"),
        node("Neg", "w", "second"),
        node("MatMul", "x,first", "h"),
        node("MatMul", "h,second"),
    ]
    return make_model(nodes, {"x": ROWS}), ROWS


def convolution_used_twice():
    nodes = [
        node("Conv", "x,w", "a"),
        node("BatchNormalization", "a,scale,shift,mean,variance", "b"),
        node("Conv", "b,w", "c"),
        node("BatchNormalization", "c,scale,shift,mean,variance"),
    ]
    return make_model(nodes, {"x": IMAGES}, {"w": noise(2, 2, 2, 2), **NORM}), IMAGES


TIED = {
    "transpose": used_twice(node("Transpose", "w", "other")),
    "identity": used_twice(node("Identity", "w", "other")),
    "reshape": used_twice(node("Reshape", "w,size", "other"), size=ints(4, 4)),
    "slice": used_twice(node("Slice", "w,a,b,a", "other"), a=ints(1), b=ints(3)),
    "chain": used_twice(
        node("Cast", "w", "cast", to=TensorProto.FLOAT),
        node("Mul", "cast,half", "scaled"),
        node("Transpose", "scaled", "other"),
        half=np.float32(0.5),
    ),
    "derived_forms": only_in_derived_forms(),
    "batch_norm": convolution_used_twice(),
}


def untrained_batch_norms():
    """As exporters write them: equal vectors stored once, and read directly or through Identity."""
    nodes = [
        node("Identity", "zeros", "second.bias"),
        node("BatchNormalization", "x,ones,zeros,zeros,ones", "a"),
        node("BatchNormalization", "a,ones,second.bias,zeros,ones"),
    ]
    constants = {"ones": np.ones(2, np.float32), "zeros": np.zeros(2, np.float32)}
    return make_model(nodes, {"x": IMAGES}, constants), IMAGES


def with_buffers():
    """Input normalisation, a folded batch norm, a blur and a transposed head, none of them tied."""
    nodes = [
        node("Sub", "x,pixel.mean", "centred"),
        node("Div", "centred,pixel.deviation", "normal"),
        node("Conv", "normal,stem.weight,stem.bias", "a"),
        node("BatchNormalization", "a,scale,shift,mean,variance", "b"),
        node("Relu", "b", "c"),
        node("MaxPool", "c", "d", kernel_shape=[2, 2]),
        node("Conv", "d,blur", "e", group=2),
        node("Mul", "e,gamma", "f"),
        node("Flatten", "f", "g"),
        node("Transpose", "head.weight", "7"),
        node("MatMul", "g,7"),
    ]
    constants = {
        "pixel.mean": noise(1, 2, 1, 1),
        "pixel.deviation": 2 + noise(2, 1, 1) ** 2,
        "stem.weight": noise(2, 2, 1, 1),
        "stem.bias": noise(2),
        "blur": np.full((2, 1, 2, 2), 0.25, np.float32),
        "gamma": noise(2, 1, 1),
        "head.weight": noise(3, 8),
    }
    return make_model(nodes, {"x": IMAGES}, {**constants, **NORM}), IMAGES


CASES = {
    **TIED,
    "untrained": untrained_batch_norms(),
    "buffers": with_buffers(),
    "cnn": small_cnn(),
}


def tuned_values(shapes):
    """Stand-ins for fine-tuned weights: different for every name, and positive for a variance."""
    ordered = enumerate(sorted(shapes.items()))
    return {name: 0.1 + np.abs(noise(*shape, seed=seed)) for seed, (name, shape) in ordered}

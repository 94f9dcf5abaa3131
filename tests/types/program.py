"""A user's program. `.ci/run` checks it with `mypy --strict`, and a test runs it.

Strict mypy reports an ignore that is not needed, so each one here asserts an error.
"""

from typing import Literal

import mlx.core as mx
from typing_extensions import assert_type

import mlxpool
from mlxpool import max_pool2d, nn

Pair = tuple[mx.array, mx.array]
x, tokens = mx.zeros((1, 8, 8, 4)), mx.zeros((2, 6, 4))
boxes, ids = mx.array([[0.0, 0, 0, 4, 4]]), mx.array([1, 0])


def functions(wanted: bool) -> None:
    assert_type(max_pool2d(x, 2), mx.array)
    assert_type(max_pool2d(x, (3, 3), 2, "same", layout="NHWC", ties="split"), mx.array)
    assert_type(max_pool2d(x, 2, return_indices=wanted), mx.array | Pair)
    values, indices = assert_type(mlxpool.min_pool2d(x, 2, return_indices=True), Pair)
    assert_type(mlxpool.max_unpool2d(values, indices, 2, output_size=x.shape), mx.array)
    assert_type(mlxpool.adaptive_max_pool2d(x, (2, None), True), Pair)
    assert_type(mlxpool.fractional_max_pool2d(x, 2, output_ratio=0.5), mx.array)
    assert_type(mlxpool.avg_pool1d(tokens, 2, padding=[(0, 1)], stream=mx.cpu), mx.array)
    assert_type(mlxpool.median_pool2d(x, 3, 1, 1, "replicate"), mx.array)
    assert_type(mlxpool.global_max_pool(x, keepdims=False), mx.array)
    assert_type(mlxpool.roi_align(x, boxes, 2, mode="max"), mx.array)
    assert_type(mlxpool.masked_pool(tokens, lengths=[6, 2], mode="cls"), mx.array)
    assert_type(mlxpool.segment_pool(tokens, [0, 2], "max", return_indices=True), Pair)
    assert_type(mlxpool.scatter_pool(tokens, ids, 2, "sum"), mx.array)
    assert_type(mlxpool.interpolate(x, scale_factor=1.5, mode="bicubic"), mx.array)
    grid = mlxpool.affine_grid(mx.zeros((1, 2, 3)), (4, 4))
    assert_type(mlxpool.grid_sample(x, grid, "nearest", "border"), mx.array)


def layers(wanted: bool) -> None:
    plain: nn.MaxPool2d = nn.MaxPool2d(2, ceil_mode=True)
    indexed: nn.MaxPool2d[Literal[True]] = nn.MaxPool2d(2, return_indices=True)
    assert_type(plain(x), mx.array)
    assert_type(nn.MaxUnpool2d(2)(*indexed(x)), mx.array)
    assert_type(nn.MinPool2d(2)(x), mx.array)
    assert_type(nn.MinPool2d(2, return_indices=False)(x), mx.array)
    assert_type(nn.MinPool2d(2, return_indices=wanted)(x), mx.array | Pair)
    assert_type(nn.AdaptiveMaxPool2d(2, True)(x), Pair)
    assert_type(nn.FractionalMaxPool2d(2, 4, return_indices=True)(x, key=mx.random.key(0)), Pair)
    assert_type(nn.SegmentPool("max", return_indices=True)(tokens, [0, 2]), Pair)
    assert_type(nn.SegmentPool()(tokens, [0, 2]), mx.array)
    assert_type(nn.AvgPool2d(2)(x), mx.array)
    assert_type(nn.Upsample(size=4, mode="area")(x), mx.array)


class Doubled(nn.MaxPool2d):
    def doubled(self, x: mx.array) -> mx.array:
        return 2 * self(x)


@mlxpool.fuse
def stem(x: mx.array, scale: float) -> mx.array:
    return max_pool2d(x * scale, 2)


def tools() -> None:
    assert_type(stem(x, 2.0), mx.array)
    assert_type(mlxpool.unfuse(mlxpool.fuse(Doubled(2))), Doubled)
    assert_type(mlxpool.unpatch(mlxpool.patch(Doubled(2))), Doubled)
    with mlxpool.use_backend("mlx"):
        how = mlxpool.explain(max_pool2d, x, 2)
    assert isinstance(how, mlxpool.Explanation)
    assert_type(how.variant, str)


def imported(path: str) -> None:
    model = assert_type(mlxpool.onnx.load(path, free_sizes=True), mlxpool.onnx.Model)
    assert_type(model(x), list[mx.array])
    assert_type(model.input_names, list[str])
    assert_type(mlxpool.onnx.CONVERTERS["Relu"](x), list[mx.array])

    @mlxpool.onnx.register("com.example.Twice", layout="broadcast")
    def twice(x: mx.array) -> mx.array:
        return 2 * x

    assert_type(twice(x), mx.array)


def mistakes() -> None:
    max_pool2d(x, 2, layout="first")  # type: ignore[call-overload]
    mlxpool.avg_pool2d(x, kernel=2)  # type: ignore[call-arg]
    mlxpool.interpolate(x, 4, mode="lanczos")  # type: ignore[arg-type]
    nn.BlurPool2d(pad_mode="zeros")  # type: ignore[arg-type]
    nn.Upsample(2)  # type: ignore[arg-type]
    mlxpool.use_backend("gpu")  # type: ignore[arg-type]
    "".join([nn.GeMPool()])  # type: ignore[list-item]
    "".join([mlxpool.onnx.load("model.onnx")])  # type: ignore[list-item]
    stem(x, "twice")  # type: ignore[arg-type]
    mlxpool.max_pool4d(x, 2)  # type: ignore[attr-defined]

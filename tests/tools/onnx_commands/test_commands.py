"""`mlxpool inspect` and `mlxpool run`."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import mlxpool
from mlxpool.onnx import CONVERTERS, Converter
from mlxpool.onnx.ops.layers import convolution
from mlxpool.tools.cli.onnx_commands import inspect_command, run_command
from mlxpool.tools.onnx.crosscheck import largest_error, run_onnxruntime
from tests.onnx_import.support import floats, ints, make_model, node, noise, small_cnn


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto, x = small_cnn()
    onnx.save(proto, "cnn.onnx")
    np.save("x.npy", x)
    np.save("double.npy", x.astype(np.float64))
    np.save("flat.npy", x.ravel())
    np.savez("misnamed.npz", image=x)
    Path("cut.onnx").write_bytes(proto.SerializeToString()[:300])
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:200])
    Path("cut.npz").write_bytes(Path("misnamed.npz").read_bytes()[:200])
    Path("pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")


def invoke(command, line, status=0):
    result = CliRunner().invoke(command, line, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_inspect_shows_geometry_and_placement():
    output = invoke(inspect_command, "cnn.onnx --shape 1,3,9,8")
    placement = mlxpool.explain(mlxpool.max_pool2d, mx.zeros((1, 9, 8, 4)), 2, ceil_mode=True)
    assert "MaxPool node 'pooled': ceil_mode=1, kernel_shape=[2, 2], strides=[2, 2]" in output
    assert f"(1, 4, 9, 8) -> (1, 4, 5, 4), channels-last: {placement}" in output
    assert "GlobalAveragePool node 'summary'" in output
    assert "Unsupported: nothing" in output


def test_inspect_fills_in_free_sizes():
    assert "input 'x': (1, 3, 224, 224)" in invoke(inspect_command, "cnn.onnx")


def test_inspect_lists_pools_beside_what_is_unsupported():
    nodes = [
        node("Celu", "x", "a", name="odd"),
        node("MaxPool", "a", "b", kernel_shape=[2]),
        node("AveragePool", "b", kernel_shape=[2], colour=1),
    ]
    onnx.save(make_model(nodes, {"x": noise(1, 2, 6)}), "odd.onnx")
    output = invoke(inspect_command, "odd.onnx", status=1)
    assert "(1, 2, 6) -> (1, 2, 5), channels-first" in output
    assert "not placed" in output
    assert "Celu node 'odd': this op is not supported" in output
    assert "attribute 'colour' is not supported" in output


@pytest.mark.parametrize("arguments", ["x.npy", "x=x.npy --no-compile"])
def test_run_saves_times_and_checks(arguments):
    output = invoke(run_command, f"cnn.onnx {arguments} -o y.npy --check")
    assert "output 'y': float32 (2, 5)" in output
    assert "ms (median)" in output
    assert "matches onnxruntime" in output
    proto, x = small_cnn()
    np.testing.assert_allclose(np.load("y.npy"), run_onnxruntime(proto, {"x": x})[0], atol=1e-5)


def test_run_takes_and_gives_npz_and_keeps_a_shape_input_on_the_host():
    inputs = {"x": noise(2, 3), "shape": ints(3, 2)}
    nodes = [node("Reshape", "x,shape", "file"), node("Neg", "x", "a/b")]
    onnx.save(make_model(nodes, inputs, outputs="file,a/b"), "two.onnx")
    np.savez("in.npz", **inputs)
    invoke(run_command, "two.onnx in.npz -o out.npz")
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["file"], inputs["x"].reshape(3, 2))
        np.testing.assert_array_equal(saved["a/b"], -inputs["x"])
    assert "2 outputs" in invoke(run_command, "two.onnx in.npz -o out.npy", status=1)


def test_run_with_free_sizes_or_random_inputs():
    onnx.save(make_model([node("Relu", "x")], {"x": noise(1, 3, 4, 4)}), "fixed.onnx")
    assert "random inputs" in invoke(run_command, "fixed.onnx --check")
    assert "--free-sizes" in invoke(run_command, "fixed.onnx x.npy", status=1)
    assert "(2, 3, 9, 8)" in invoke(run_command, "fixed.onnx x.npy --free-sizes --check")


def test_check_fails_on_a_wrong_result(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Relu", Converter("Relu", lambda x: mx.abs(x) + 1))
    assert "differs from onnxruntime" in invoke(run_command, "cnn.onnx x.npy --check", status=1)


def test_largest_error_sees_shapes_and_nans():
    assert largest_error(floats(np.nan, 9), floats(np.nan, 10)) == pytest.approx(0.1)
    assert largest_error(floats(np.nan), floats(1)) == np.inf
    assert largest_error(floats(1, 1), floats(1)) == np.inf
    assert largest_error(ints(10**6), ints(10**6 + 1)) == 1


@pytest.mark.parametrize(
    ("command", "line", "cause"),
    [
        (inspect_command, "absent.onnx", "does not exist"),
        (inspect_command, "pointer.onnx", "Git LFS pointer"),
        (inspect_command, "cnn.onnx --shape big", "--shape needs sizes"),
        (inspect_command, "cnn.onnx --shape z=1,3,8,8", "unknown input 'z'"),
        (inspect_command, "cnn.onnx --shape 1,4,8,8", "has shape (1, 4, 8, 8)"),
        (run_command, "cut.onnx x.npy", "truncated"),
        (run_command, "cnn.onnx absent.npy", "does not exist"),
        (run_command, "cnn.onnx cut.npy", "truncated"),
        (run_command, "cnn.onnx cut.npz", "truncated"),
        (run_command, "cnn.onnx image=x.npy", "unknown input 'image'"),
        (run_command, "cnn.onnx misnamed.npz", "unknown input 'image'"),
        (run_command, "cnn.onnx x.npy x.npy", "one input too many"),
        (run_command, "cnn.onnx double.npy", "has type float64"),
        (run_command, "cnn.onnx flat.npy", "takes (batch, 3, height, width)"),
        (run_command, "cnn.onnx x.npy -o y.txt", "must end in .npy or .npz"),
        (run_command, "cnn.onnx x.npy -o nowhere/y.npy", "does not exist"),
    ],
)
def test_errors_are_one_line(command, line, cause):
    [message] = invoke(command, line, status=1).splitlines()
    assert cause in message


def test_check_names_the_first_node_that_departs(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Mul", Converter("Mul", lambda a, b: a * b + 1))
    output = invoke(run_command, "cnn.onnx x.npy --check --no-compile", status=1)
    assert "the first to depart is Mul node 'halved'" in output


def test_check_also_names_the_node_that_makes_nan_of_a_small_error(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Abs", Converter("Abs", lambda x: mx.abs(x) - 0.01))
    nodes = [node("Abs", "x", "a"), node("Sqrt", "a", "root"), node("Neg", "root")]
    onnx.save(make_model(nodes, {"x": floats(0)}), "root.onnx")
    np.save("zero.npy", floats(0))
    output = invoke(run_command, "root.onnx zero.npy --check --no-compile", status=1)
    assert "first to depart is Abs node 'a'" in output and "is Sqrt node 'root', by inf" in output


def test_check_names_every_node_of_those_that_were_reordered(monkeypatch):
    monkeypatch.setattr(convolution, "_in_groups", lambda convolve, x, w, _: -convolve(x, w))
    with mlxpool.use_backend("mlx"):  # a GPU fuses further nodes with these
        output = invoke(run_command, "cnn.onnx x.npy --check --no-compile", status=1)
    assert "depart is Conv node 'features' with MaxPool node 'pooled' with Relu node" in output


def test_check_takes_over_random_numbers():
    nodes = [node("RandomNormalLike", "x", "noise"), node("Add", "x,noise")]
    onnx.save(make_model(nodes, {"x": noise(2, 3)}), "noisy.onnx")
    output = invoke(run_command, "noisy.onnx --check --no-compile")
    assert "matches onnxruntime, given its 6 random numbers" in output


@pytest.mark.parametrize(("nudge", "status"), [(1e-6, 0), (0.1, 1)])
def test_check_takes_over_a_tie_that_rounding_decides_and_no_more(monkeypatch, nudge, status):
    monkeypatch.setitem(CONVERTERS, "Abs", Converter("Abs", lambda x: mx.abs(x) + nudge))
    nodes = [
        node("Abs", "x", "a"),
        node("QuantizeLinear", "a,scale", "b"),
        node("DequantizeLinear", "b,scale"),
    ]
    onnx.save(make_model(nodes, {"x": floats(0, 0)}, {"scale": np.float32(1)}), "tie.onnx")
    np.save("tie.npy", floats(0.5, 1))
    output = invoke(run_command, "tie.onnx tie.npy --check --no-compile", status)
    assert ("depart is Abs node 'a'" if status else "given 1 quantised value") in output


def test_run_takes_a_narrower_integer_type():
    onnx.save(make_model([node("Neg", "x")], {"x": ints(0)}), "ids.onnx")
    np.save("ids.npy", np.array([3], np.int32))
    assert "matches onnxruntime" in invoke(run_command, "ids.onnx ids.npy --check")

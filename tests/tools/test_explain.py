"""`mlxpool explain`."""

import mlx.core as mx
import pytest
from click.testing import CliRunner

import mlxpool
from mlxpool.tools.cli import main

POOL = ("--shape", "2,9,9,8", "--kernel", "3", "--stride", "2")


def output(*arguments):
    result = CliRunner().invoke(main, ["explain", *arguments])
    assert result.exit_code == 0, result.output
    return result.output


def explanation():
    return mlxpool.explain(mlxpool.max_pool2d, mx.zeros((2, 9, 9, 8), mx.float16), 3, 2)


def test_it_says_what_python_says(kernels):
    assert output(*POOL).splitlines()[1:] == [f"  forward, pool: {explanation()}"]


def test_the_source_is_that_of_both_gpus_and_the_rest_is_comments():
    text = output(*POOL, "--source")
    for gpu in ("metal", "cuda"):
        assert explanation().source(gpu) in text
        text = text.replace(explanation().source(gpu), "")
    assert all(line.startswith("//") for line in text.splitlines() if line)


@pytest.mark.parametrize(("gpu", "entry"), [("metal", "[[kernel]]"), ("cuda", "__global__")])
def test_training_adds_the_kernels_of_the_gradient(gpu, entry):
    text = output(*POOL, "--train", "--source", "--backend", gpu)
    assert text.count(entry) == text.count(" back end, variant") == 3
    assert f"// training, spread: {gpu} back end" in text


def test_a_fused_block_shows_its_generated_load():
    with mlxpool.use_backend("mlx"):
        text = output("silu-global", "--source", "--backend", "metal")
    assert text.count("[[kernel]]") >= 1 and "sigmoid" in text.lower()
    assert "here a call runs as plain MLX" in text


def test_a_bad_window_gets_one_line():
    result = CliRunner().invoke(main, ["explain", "--shape", "1,4,4,3", "--kernel", "9"])
    (line,) = result.output.splitlines()
    assert result.exit_code == 1 and "kernel_size" in line

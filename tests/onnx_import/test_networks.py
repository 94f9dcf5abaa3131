"""Whole networks against onnxruntime and PyTorch."""

import math
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from PIL import Image, ImageDraw

from mlxpool.onnx import load
from mlxpool.onnx.graph.values import ChannelsLast
from mlxpool.onnx.reading.parsing import input_names
from mlxpool.tools.onnx.crosscheck import run_onnxruntime, with_free_sizes

from .support import (
    assert_matches_onnxruntime,
    assert_outputs,
    node,
    noise,
    pools_on_kernels,
    small_cnn,
    steps_of,
    through_hook,
)

ROOT = Path(__file__).resolve().parents[2]
LIGHT_MODELS = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


def run_script(name, *arguments):
    command = [sys.executable, "-m", name, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("size", [(320, 320), (100, 75)], ids=str)
def test_u2netp_matches_onnxruntime(u2netp_path, size):
    x = noise(1, 3, *size)
    expected = run_onnxruntime(with_free_sizes(onnx.load(u2netp_path)), {"input.1": x})
    model = load(u2netp_path, free_sizes=size != (320, 320))
    with pools_on_kernels(33):
        outputs = model(x)
    assert len(outputs) == 7
    assert_outputs(outputs, expected, rtol=0, atol=1e-4)


def test_u2netp_reads_nothing_back_to_the_host(u2netp_path):
    model = load(u2netp_path)
    # While mx.compile traces, reading anything that follows from the input or a weight raises.
    with pools_on_kernels(33):
        outputs = mx.compile(model, inputs=model.state)(mx.zeros((1, 3, 320, 320)))
    assert [y.shape for y in outputs] == [(1, 1, 320, 320)] * 7


def test_u2netp_never_leaves_channels_last(u2netp_path):
    steps = steps_of(load(u2netp_path), mx.zeros((1, 3, 320, 320)))
    assert {type(outputs[0]) for _, outputs in steps} == {ChannelsLast}


def test_u2netp_through_the_hook_has_the_right_shapes_at_odd_sizes(u2netp_path):
    with pools_on_kernels(33):
        outputs = through_hook(onnx.load(u2netp_path), [noise(1, 3, 100, 75)])
    assert [y.shape for y in outputs] == [(1, 1, 100, 75)] * 7


def with_random_weights(proto):
    """The light models fill each weight with one number, so all their classes score the same."""
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    random = np.random.default_rng(0)
    for fill in [step for step in proto.graph.node if step.op_type == "ConstantOfShape"]:
        shape = shapes[fill.input[0]]
        if len(shape) > 1:
            weight = random.standard_normal(shape, np.float32) / math.sqrt(shape[1:].prod())
        else:
            weight = random.uniform(0.5, 1, shape).astype(np.float32)
        fill.CopyFrom(node("Constant", "", fill.output[0], value=numpy_helper.from_array(weight)))
    return proto


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet"])
@pytest.mark.parametrize("random_weights", [False, True])
def test_light_model(name, random_weights):
    proto = onnx.load(LIGHT_MODELS / f"light_{name}.onnx")
    if random_weights:
        proto = with_random_weights(proto)
    inputs = dict.fromkeys(input_names(proto), noise(1, 3, 224, 224))
    with pools_on_kernels():
        assert_matches_onnxruntime(proto, inputs, rtol=1e-3, atol=1e-8)


class Segmenter(torch.nn.Module):
    """A little of every common block: residual, depthwise, gated, pooled and upsampled."""

    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Conv2d(3, 8, 3)
        self.norm = torch.nn.BatchNorm2d(8)
        self.depthwise = torch.nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.gate = torch.nn.Conv2d(8, 8, 1)
        self.up = torch.nn.ConvTranspose2d(8, 4, 2, stride=2)
        self.head = torch.nn.Conv2d(12, 2, 1)

    def forward(self, x):
        skip = self.stem(F.pad(x, (1, 1, 1, 1), mode="reflect"))
        y = F.max_pool2d(F.relu(self.norm(skip)), 3, 2, 1, ceil_mode=True)
        y = y + F.hardswish(self.depthwise(y))
        y = y * F.hardsigmoid(self.gate(F.adaptive_avg_pool2d(y, 1)))
        y = self.up(F.avg_pool2d(y, 2, 1))
        y = F.interpolate(y, size=skip.shape[2:], mode="bilinear")
        return self.head(torch.cat([y, skip], 1)).softmax(1).view(x.shape[0], -1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [11, 13, 18])
def test_pytorch_export_has_the_same_outputs_and_gradients(tmp_path, opset):
    torch.manual_seed(0)
    network = Segmenter()
    network(torch.randn(4, 3, 8, 8) * 3 + 1)
    path = tmp_path / "segmenter.onnx"
    torch.onnx.export(
        network.eval(),
        (torch.zeros(1, 3, 16, 16),),
        path,
        dynamo=False,
        opset_version=opset,
        input_names=["x"],
        dynamic_axes={"x": [0, 2, 3]},
    )
    x, probe = noise(2, 3, 13, 10), noise(2, 2 * 13 * 10)
    expected = network(torch.from_numpy(x))
    (expected * torch.from_numpy(probe)).sum().backward()

    model = load(path)
    with pools_on_kernels(3):
        assert_outputs(model(x), [expected.detach().numpy()])
    _, gradients = nn.value_and_grad(model, lambda: (model(x)[0] * mx.array(probe)).sum())()
    for name in ("stem", "depthwise", "gate", "up", "head"):
        theirs = getattr(network, name).weight.grad.permute(0, 2, 3, 1).numpy()
        assert_outputs([gradients["weights"][f"{name}_weight"]], [theirs], atol=1e-4, label=name)


def test_remove_background_script(u2netp_path, tmp_path):
    photo = Image.new("RGB", (150, 120), (225, 230, 235))
    ImageDraw.Draw(photo).ellipse((45, 30, 105, 90), fill=(200, 30, 20))
    photo.save(tmp_path / "ball.jpg")
    cutout = tmp_path / "cutout.png"
    result = run_script(
        "scripts.remove_background", u2netp_path, tmp_path / "ball.jpg", cutout, "--size=96"
    )
    assert result.returncode == 0, result.stderr
    alpha = np.asarray(Image.open(cutout).getchannel("A"))
    assert alpha.shape == (120, 150)
    assert alpha[50:70, 65:85].min() > 200
    assert alpha[:15].max() < 100


def test_benchmark_script(tmp_path):
    pytest.importorskip("onnx2mlx")
    onnx.save(small_cnn()[0], tmp_path / "model.onnx")
    result = run_script(
        "benchmarks.peers.onnx_model", tmp_path / "model.onnx", "--rounds=1", "--seconds=0"
    )
    assert result.returncode == 0, result.stderr
    rows = {line[:16].strip(): line.split() for line in result.stdout.splitlines()}
    assert float(rows["mlxpool"][-1]) < 1e-4
    assert float(rows["onnx2mlx + hook"][-1]) < 1e-4
    assert "back end" in result.stdout

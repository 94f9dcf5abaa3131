"""Small networks of every kind that pools. benchmarks/onnx_coverage.py runs the full-size ones."""

import mlx.core as mx
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import networks
from benchmarks.exporting import with_statistics
from mlxpool.onnx import load
from mlxpool.tools.onnx.crosscheck import run_onnxruntime
from mlxpool.tools.onnx.inspection import inspect_model

from .exports import exported, outputs_of
from .support import assert_outputs, noise, pools_on_kernels

pytestmark = pytest.mark.xdist_group("exports")


class Classifier(nn.Module):
    """A block each of DenseNet, Inception, ShuffleNet, EfficientNet, a blur and PoolFormer."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
        self.dense = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1))
        self.branches = nn.ModuleList(nn.Conv2d(8, 4, k, padding="same") for k in (1, (1, 3)))
        self.excite, self.norm = nn.Conv2d(8, 8, 1), nn.GroupNorm(1, 8)
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(8, 5))
        self.register_buffer("blur", torch.full((8, 1, 3, 3), 1 / 9))

    def forward(self, x):
        x = self.stem(x)
        x = torch.cat([x, self.dense(x)], 1)
        x = torch.cat([F.relu(branch(x)) for branch in self.branches], 1)
        n, _, h, w = x.shape
        x = x.view(n, 2, 4, h, w).transpose(1, 2).reshape(n, 8, h, w)
        x = F.silu(x) * self.excite(x.mean((2, 3), keepdim=True)).sigmoid()
        x = F.conv2d(F.pad(x, [1] * 4, "reflect"), self.blur, stride=2, groups=8)
        y = self.norm(x)
        x = x + F.avg_pool2d(y, 3, 1, 1, count_include_pad=False) - y
        return self.head(F.adaptive_avg_pool2d(x, 1))


class Windowed(nn.Module):
    """ConvNeXt's channels-last block, and attention in shifted windows as Swin and MaxViT have."""

    def __init__(self):
        super().__init__()
        self.patches, self.norm = nn.Conv2d(3, 8, 2, 2), nn.LayerNorm(8)
        self.mlp, self.qkv = nn.Sequential(nn.Linear(8, 8), nn.GELU()), nn.Linear(8, 24)

    def forward(self, x):
        x = self.mlp(self.norm(self.patches(x).permute(0, 2, 3, 1))).roll((1, 1), (1, 2))
        n, h, w, c = x.shape
        windows = x.view(n, h // 2, 2, w // 2, 2, c).transpose(2, 3).reshape(-1, 4, c)
        q, k, v = self.qkv(windows).chunk(3, -1)
        y = torch.einsum("bij,bjc->bic", (q @ k.transpose(1, 2)).softmax(-1), v)
        y = y.view(n, h // 2, w // 2, 2, 2, c).transpose(2, 3).reshape(n, h, w, c)
        return F.adaptive_avg_pool2d(y.permute(0, 3, 1, 2), 1).flatten(1)


def video():
    layers = nn.Conv3d(3, 4, (1, 3, 3)), nn.BatchNorm3d(4), nn.ReLU(), nn.MaxPool3d((1, 2, 2))
    return nn.Sequential(*layers, nn.Conv3d(4, 4, (3, 1, 1)), nn.AdaptiveAvgPool3d(1))


IMAGES = (2, 3, 12, 16), (3, 3, 16, 12)
NETWORKS = {
    "classifier": (Classifier, *IMAGES),
    "windowed": (Windowed, *IMAGES),
    "video": (video, (2, 3, 4, 6, 6), (1, 3, 5, 8, 7)),
    "unet": (networks.UNet, *IMAGES),
    "segnet": (networks.SegNet, *IMAGES),
    "crnn": (networks.CRNN, (2, 1, 16, 8), (3, 1, 16, 12)),
    "xvector": (networks.XVector, (2, 24, 15), (3, 24, 21)),
    "sentence_encoder": (networks.SentenceEncoder, (2, 6), (3, 9)),
}
# The older exporter cannot write an unpool. The newer one takes a second or more for each network.
EXPORTS = [(name, False) for name in NETWORKS if name != "segnet"]
EXPORTS += [(name, True) for name in ("classifier", "segnet", "sentence_encoder")]


def example(shape):
    is_tokens = len(shape) == 2
    return np.random.default_rng(0).integers(0, 50, shape) if is_tokens else noise(*shape)


def built(name, x):
    torch.manual_seed(0)
    return with_statistics(NETWORKS[name][0](), torch.from_numpy(x))


@pytest.mark.parametrize(("name", "dynamo"), EXPORTS)
def test_a_dynamic_export_matches_onnxruntime_at_two_sizes(name, dynamo):
    first, second = map(example, NETWORKS[name][1:])
    free_axes = [axis for axis in range(first.ndim) if first.shape[axis] != second.shape[axis]]
    proto = exported(built(name, first), first, dynamo, free_axes)
    model = load(proto)
    for x in (first, second):
        assert_outputs(model(x), run_onnxruntime(proto, {"x": x}), atol=1e-4)
    if name != "sentence_encoder":
        # While mx.compile traces, reading a tensor back raises.
        with pools_on_kernels():
            mx.compile(model)(mx.array(first))
    assert not inspect_model(proto, {"x": first.shape}).syncs
    assert "ScatterND" not in {step.op_type for step in model.blueprint.plain.nodes}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(("name", "dynamo"), [*EXPORTS[:-3], ("classifier", True)])
def test_an_export_at_a_fixed_batch_is_right_at_another(name, dynamo, batch):
    shape = NETWORKS[name][1][1:]
    first, x = example((batch, *shape)), example((3, *shape))
    network = built(name, x)
    model = load(exported(network, first, dynamo), free_sizes=True)
    assert_outputs(model(x), outputs_of(network, x), atol=1e-4)

"""Whole networks, as people write them: one line fuses every pool."""

import math

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

import mlxpool
from tests.comparing import assert_close
from tests.conftest import needs_quantized_products


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1), nn.BatchNorm(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride), nn.BatchNorm(outputs)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else None

    def __call__(self, x):
        y = self.bn2(self.conv2(nn.relu(self.bn1(self.conv1(x)))))
        y += x if self.downsample is None else self.downsample(x)
        return nn.relu(y)


class ResNet18(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3), nn.BatchNorm(width)
        self.maxpool, self.avgpool = nn.MaxPool2d(3, 2, 1), mlxpool.nn.AdaptiveAvgPool2d(1)
        for i in range(4):
            first = BasicBlock(width << max(i - 1, 0), width << i, 2 if i else 1)
            setattr(self, f"layer{i}", nn.Sequential(first, BasicBlock(width << i, width << i, 1)))
        self.fc = nn.Linear(width * 8, 10)

    def __call__(self, x):
        x = self.maxpool(nn.relu(self.bn1(self.conv1(x))))
        for i in range(4):
            x = getattr(self, f"layer{i}")(x)
        return self.fc(self.avgpool(x).flatten(1))


class Bert(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.words, self.positions = nn.Embedding(50, width), nn.Embedding(16, width)
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.1)
        self.encoder = nn.TransformerEncoder(2, width, 1, 2 * width, 0.1, nn.gelu, False)

    def __call__(self, ids, mask):
        x = self.dropout(self.norm(self.words(ids) + self.positions(mx.arange(ids.shape[1]))))
        x = self.encoder(x, mx.where(mask, 0, -math.inf)[:, None, None])
        weights = mask[..., None].astype(x.dtype)
        return (x * weights).sum(1) / mx.maximum(weights.sum(1), 1e-9)


def resnet():
    return ResNet18(), [mx.random.normal((2, 64, 64, 3))]


def bert():
    return Bert(), [mx.random.randint(0, 50, (2, 9)), mx.arange(9) < mx.array([[9], [4]])]


@pytest.mark.parametrize("training", [False, True], ids=["eval", "training"])
@pytest.mark.parametrize("quantized", [False, True], ids=["float", "quantized"])
@pytest.mark.parametrize("make", [resnet, bert])
def test_every_pool_is_fused(make, quantized, training, fusing):
    if quantized and make is bert:
        needs_quantized_products()

    def prepared(change):
        mx.random.seed(0)
        model, inputs = make()
        if quantized:
            nn.quantize(model)
        return change(model.train(training)), inputs

    (model, inputs), (fused, _) = prepared(mlxpool.patch), prepared(mlxpool.fuse)
    explanation = mlxpool.explain(fused, *inputs)
    assert not explanation.refusal
    kernels = [" ".join(kernel.steps) for kernel in explanation.kernels]
    pools = ["Maximum max pool", "Maximum Sum"] if make is resnet else ["Multiply Sum"]
    assert all(any(pool in kernel for kernel in kernels) for pool in pools)
    assert not {"Sum", "Max", "Deviation"} & {each.step for each in explanation.left_out}

    def step(each):
        mx.random.seed(1)
        loss = nn.value_and_grad(each, lambda: mx.sin(each(*inputs)).sum())
        return [y for _, y in tree_flatten([loss(), each.parameters()]) if y.dtype == mx.float32]

    for pair in zip(step(fused), step(model), strict=True):
        assert_close(*pair, 2e-2)
    assert fusing

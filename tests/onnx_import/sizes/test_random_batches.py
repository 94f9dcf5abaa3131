"""Random networks, exported at one batch and run at another, are right or are refused.

Each step's sizes are Python integers, so the export has its batch baked in wherever it can.
"""

import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from mlxpool.onnx import load

from ..exports import exported, outputs_of
from ..support import assert_outputs, noise

pytestmark = pytest.mark.xdist_group("exports")


def weights(*shape):
    return torch.from_numpy(noise(*shape)) / 2


def attention(x, n, c, w):
    """As PyTorch's own has it: steps first, and the heads joined to the batch."""
    heads = x.permute(2, 0, 1).reshape(w, n * 2, c // 2).transpose(0, 1)
    mixed = (heads @ heads.transpose(1, 2)).softmax(-1) @ heads
    rows = F.linear(mixed.transpose(0, 1).reshape(w * n, c), weights(c, c))
    return rows.view(w, n, c).permute(1, 2, 0)


def scattered(x, n, c, w):
    return x.scatter(2, torch.zeros(n, c, 1, dtype=torch.int64), torch.ones(n, c, 1))


def assigned(x, n, c, w):
    y = x.clone()
    y[:, 0] = y[:, 1] * 2
    return y


# Each takes x of (n, c, w), where c is even, and gives another such.
APART = [
    attention,
    scattered,
    lambda x, n, c, w: x.tanh() * weights(c, 1),
    lambda x, n, c, w: F.conv1d(x, weights(4, c, 3), padding=1),
    lambda x, n, c, w: F.max_pool1d(x.relu(), 2, 1, 1),
    lambda x, n, c, w: F.interpolate(x, 5, mode="linear"),
    lambda x, n, c, w: F.pad(x, (1, 0)).flip(2),
    lambda x, n, c, w: F.layer_norm(x, [w]),
    lambda x, n, c, w: F.group_norm(x, 2),
    lambda x, n, c, w: x - x.mean((1, 2), keepdim=True),
    lambda x, n, c, w: x * x.amax(2).unsqueeze(2).sigmoid(),
    lambda x, n, c, w: x.softmax(1).cumsum(2),
    lambda x, n, c, w: x.reshape(n, 2, -1, w).transpose(1, 2).reshape(n, c, w),
    lambda x, n, c, w: x.reshape(n * c, w).softmax(1).view(n, c, w),
    lambda x, n, c, w: x.reshape(-1, w).cumsum(1).view(-1, c, w),
    lambda x, n, c, w: (x.flatten(1) @ weights(c * w, 12)).view(n, 4, 3),
    lambda x, n, c, w: (
        (x.transpose(0, 1).reshape(c * n, -1) @ weights(w, w)).view(c, n, w).transpose(0, 1)
    ),
    lambda x, n, c, w: torch.cat([weights(1, c, 1).expand(n, c, 1), x], 2),
    lambda x, n, c, w: torch.cat(x.chunk(2, 1)[::-1], 1),
    lambda x, n, c, w: x + x[:, :1].expand(n, c, w) + torch.ones(n, c, w),
    lambda x, n, c, w: x[:, [1, 0]].repeat(1, 2, 1),
    lambda x, n, c, w: x.gather(2, x.argmax(2, keepdim=True)) - x,
    lambda x, n, c, w: torch.einsum("ncw,ndw->ncd", x, x).tanh(),
    lambda x, n, c, w: x.transpose(0, 2).sum(0).T.unsqueeze(2) + x.tril(),
]
OTHERS = [
    assigned,
    lambda x, n, c, w: x - x.mean(0),
    lambda x, n, c, w: x / x.abs().amax(),
    lambda x, n, c, w: x.softmax(0),
    lambda x, n, c, w: x.cumsum(0),
    lambda x, n, c, w: x.flip(0),
    lambda x, n, c, w: x + x[0],
    lambda x, n, c, w: x.transpose(0, 1).reshape(c, -1).softmax(1).view(c, n, w).transpose(0, 1),
    lambda x, n, c, w: x - x.transpose(0, 1).reshape(c, n * w).mean(1).view(1, c, 1),
    lambda x, n, c, w: x + (x.flatten(1) @ x.flatten(1).T).sum(1).view(n, 1, 1),
    lambda x, n, c, w: torch.einsum("ncw,mcw->ncw", x, x),
    lambda x, n, c, w: F.pad(x, (0, 0, 0, 0, 1, -1)),
    lambda x, n, c, w: F.avg_pool1d(x.transpose(0, 2), 3, 1, 1).transpose(0, 2),
    lambda x, n, c, w: x.permute(1, 2, 0).triu().permute(2, 0, 1),
]
ENDINGS = [
    lambda x, n, c, w: x,
    lambda x, n, c, w: x.reshape(n, -1),
    lambda x, n, c, w: x.mean(2),
    lambda x, n, c, w: x.permute(2, 0, 1),
]
OTHER_ENDINGS = [
    lambda x, n, c, w: x.transpose(0, 1).reshape(c, -1).mean(1),
    lambda x, n, c, w: x.transpose(0, 1).reshape(c, -1),
    lambda x, n, c, w: x.transpose(0, 1).reshape(c * n, -1),
    lambda x, n, c, w: x.reshape(-1, w),
    lambda x, n, c, w: x.flatten(),
    lambda x, n, c, w: x.sum(),
]


def outcome(seed, dynamo=False):
    rng = random.Random(seed)
    steps = [rng.choice(OTHERS if rng.random() < 0.12 else APART) for _ in range(rng.randint(1, 4))]
    steps.append(rng.choice(OTHER_ENDINGS if rng.random() < 0.25 else ENDINGS))
    old, new = rng.choice([(1, 2), (1, 3), (1, 4), (2, 1), (2, 3), (3, 4)])

    def network(x):
        for step in steps:
            x = step(x, *map(int, x.shape))
        return x

    model, x = load(exported(network, noise(old, 4, 3), dynamo), free_sizes=True), noise(new, 4, 3)
    try:
        outputs = model(x)
    except ValueError as error:
        assert f"takes only the batch of {old}" in str(error), seed
        assert not set(steps) <= {*APART, *ENDINGS}, f"seed {seed}: {error}"
        return "refused"
    assert_outputs(outputs, outputs_of(network, x), 1e-3, 1e-3, label=f"seed {seed}")
    return "right"


def test_random_networks_are_right_or_refused():
    counts = Counter(map(outcome, range(120)))
    assert counts["right"] > 60 and counts["refused"] > 20

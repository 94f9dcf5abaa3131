"""Trains a small CNN whose blocks are fused: batch norm, ReLU and the pool share one kernel."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers

import mlxpool

SIDE, DIRECTIONS = 16, 4


def block(inputs: int, outputs: int, pool: nn.Module) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return mlxpool.fuse(nn.Sequential(convolution, nn.BatchNorm(outputs), nn.ReLU(), pool))


def stripes(count: int) -> tuple[mx.array, mx.array]:
    """Noisy images of stripes, and which way they run."""
    labels = mx.random.randint(0, DIRECTIONS, (count,))
    angles, cells = labels[:, None, None] * mx.pi / DIRECTIONS, mx.arange(SIDE)
    distances = cells[:, None] * mx.cos(angles) + cells * mx.sin(angles)
    waves = mx.sin(1.5 * distances + mx.random.uniform(0, 2 * mx.pi, (count, 1, 1)))
    return (waves + 0.5 * mx.random.normal(waves.shape))[..., None], labels


def loss(images: mx.array, labels: mx.array) -> mx.array:
    return nn.losses.cross_entropy(model(images), labels, reduction="mean")


mx.random.seed(0)
model = nn.Sequential(
    block(1, 8, mlxpool.nn.MaxPool2d(2)),
    block(8, 16, mlxpool.nn.GlobalAvgPool(keepdims=False)),
    nn.Linear(16, DIRECTIONS),
)
optimizer = optimizers.Adam(2e-2)
for step in range(1, 41):
    value, gradients = nn.value_and_grad(model, loss)(*stripes(32))
    optimizer.update(model, gradients)
    mx.eval(model, optimizer.state)
    if step % 10 == 0:
        print(f"step {step}: loss {value:.3f}")

model.eval()
images, labels = stripes(200)
print(f"{(model(images).argmax(1) == labels).sum().item()} of 200 new images classified correctly")
print(mlxpool.explain(model.layers[0], images, backend="metal"))

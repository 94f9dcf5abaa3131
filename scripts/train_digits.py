"""Train one small CNN on scikit-learn's digits twice: with mlx.nn's pooling, then patched.

    python scripts/train_digits.py [--steps 300] [--seed 0]

Both runs start from the same weights and see the same batches, so their losses should agree up to
rounding. Exits with status 1 if they do not, or if the patched model fails to learn.
"""

from __future__ import annotations

from dataclasses import dataclass

import click
import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
from sklearn.datasets import load_digits

import mlxpool

BATCH_SIZE = 64
HELD_OUT = 360
LOSS_TOLERANCE = 0.02
LEAST_ACCURACY = 0.9


@dataclass(frozen=True)
class Run:
    """The loss at every step, and the final accuracy on held-out images."""

    losses: np.ndarray
    accuracy: float


def build_model() -> nn.Module:
    """Return a CNN for 8x8 images, written with mlx.nn alone."""
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(3, stride=2, padding=1),
        nn.Conv2d(8, 16, 3, padding=1),
        nn.ReLU(),
        nn.AvgPool2d(2),
        lambda x: x.flatten(1),
        nn.Linear(64, 10),
    )


def train(*, patched: bool, steps: int, seed: int = 0) -> Run:
    """Train a fresh model on the default device."""
    rng = np.random.default_rng(seed)
    digits = load_digits()
    order = rng.permutation(len(digits.target))
    images = mx.array((digits.images[order, :, :, None] / 8 - 1).astype(np.float32))
    labels = mx.array(digits.target[order])

    mx.random.seed(seed)
    model = build_model()
    if patched:
        mlxpool.patch(model)

    def batch_loss(batch: mx.array) -> mx.array:
        return nn.losses.cross_entropy(model(images[batch]), labels[batch], reduction="mean")

    loss_and_gradients = nn.value_and_grad(model, batch_loss)
    optimizer = mlx.optimizers.SGD(mlx.optimizers.cosine_decay(0.05, steps), momentum=0.9)
    losses = []
    for _ in range(steps):
        batch = mx.array(rng.integers(HELD_OUT, len(order), BATCH_SIZE))
        loss, gradients = loss_and_gradients(batch)
        optimizer.update(model, gradients)
        mx.eval(loss, model.parameters(), optimizer.state)
        losses.append(loss.item())

    correct = model(images[:HELD_OUT]).argmax(axis=1) == labels[:HELD_OUT]
    return Run(np.array(losses), float(correct.mean()))


@click.command(help=__doc__)
@click.option("--steps", default=300, show_default=True, type=click.IntRange(min=1))
@click.option("--seed", default=0, show_default=True, type=click.IntRange(min=0))
def main(steps: int, seed: int) -> None:
    plain = train(patched=False, steps=steps, seed=seed)
    patched = train(patched=True, steps=steps, seed=seed)
    gap = np.abs(plain.losses - patched.losses).max()

    click.echo(f"device: {mx.default_device()}")
    click.echo(f"{'step':>8} {'mlx.nn':>10} {'patched':>10}")
    for step in sorted({*range(0, steps, max(steps // 10, 1)), steps - 1}):
        click.echo(f"{step + 1:>8} {plain.losses[step]:>10.6f} {patched.losses[step]:>10.6f}")
    click.echo(f"{'accuracy':>8} {plain.accuracy:>10.1%} {patched.accuracy:>10.1%}")
    click.echo(f"largest difference in loss: {gap:.2g}")

    if not gap <= LOSS_TOLERANCE:
        raise click.ClickException(f"the losses differ by more than {LOSS_TOLERANCE}")
    if patched.accuracy < LEAST_ACCURACY:
        raise click.ClickException(f"accuracy is under {LEAST_ACCURACY:.0%}; try more --steps")


if __name__ == "__main__":
    main()

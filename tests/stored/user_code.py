"""A user's own classes and functions, which the stored pickles name."""

import mlx.core as mx
import mlx.nn as nn

import mlxpool


def snake(x, *, alpha=1.0):
    return x + mx.sin(alpha * x) ** 2 / alpha


def doubled(x):
    return 2 * x


class OwnPool(nn.MaxPool2d):
    pass


class OwnLayer(mlxpool.nn.AvgPool2d):
    pass


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = mx.array([0.5, -1.0, 2.0])

    def __call__(self, x):
        return mlxpool.max_pool2d(nn.relu(x * self.gain), 2)


class BlockWithFusedMethod(Block):
    @mlxpool.fuse
    def __call__(self, x):
        return mlxpool.avg_pool2d(x * self.gain, 2)

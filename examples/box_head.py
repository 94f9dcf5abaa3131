"""A detector's box head: pool each proposal from a feature pyramid, and learn to classify it."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers

import mlxpool

SIDE, CLASSES = 128, 3


class BoxHead(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        # As in torchvision. Its canonical_scale of 224 suits larger images than these.
        self.pool = mlxpool.nn.MultiScaleRoIAlign(["0", "1", "2"], 7, 2, canonical_scale=64)
        self.layers = nn.Sequential(
            nn.Linear(7 * 7 * channels, 64), nn.ReLU(), nn.Linear(64, CLASSES)
        )

    def __call__(self, pyramid: dict[str, mx.array], boxes: list[mx.array]) -> mx.array:
        patches = self.pool(pyramid, boxes, [(SIDE, SIDE)] * len(boxes))  # (boxes, 7, 7, channels)
        return self.layers(patches.flatten(1))


def scene() -> tuple[mx.array, mx.array, mx.array]:
    """A noisy image with a coloured square in each quarter, their boxes and their colours."""
    corners = mx.array([[0, 0], [64, 0], [0, 64], [64, 64]]) + mx.random.randint(0, 8, (4, 2))
    boxes = mx.concatenate([corners, corners + mx.random.randint(12, 56, (4, 1))], 1)
    image, colours = 0.3 * mx.random.normal((SIDE, SIDE, 3)), mx.random.randint(0, CLASSES, (4,))
    for (left, top, right, bottom), colour in zip(boxes.tolist(), colours.tolist(), strict=True):
        image[top:bottom, left:right, colour] += 1
    return image, boxes, colours


def batch(size: int) -> tuple[dict[str, mx.array], list[mx.array], mx.array]:
    """Average pools of the images stand in for a backbone's maps, at strides 4, 8 and 16."""
    images, boxes, colours = zip(*(scene() for _ in range(size)), strict=True)
    pyramid = {str(level): mlxpool.avg_pool2d(mx.stack(images), 4 << level) for level in range(3)}
    return pyramid, list(boxes), mx.concatenate(colours)


def loss(pyramid: dict[str, mx.array], boxes: list[mx.array], colours: mx.array) -> mx.array:
    return nn.losses.cross_entropy(head(pyramid, boxes), colours, reduction="mean")


mx.random.seed(0)
head, optimizer = BoxHead(channels=3), optimizers.Adam(3e-3)
for _ in range(20):
    optimizer.update(head, nn.value_and_grad(head, loss)(*batch(2))[1])
    mx.eval(head, optimizer.state)

pyramid, boxes, colours = batch(8)
right = (head(pyramid, boxes).argmax(1) == colours).sum().item()
print(f"{right} of {len(colours)} new boxes classified correctly")

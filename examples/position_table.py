"""A vision transformer's table of positions, resized for images of any size."""

import mlx.core as mx
import mlx.nn as nn

import mlxpool

PATCH, SIDE, WIDTH = 14, 37, 64


class Embedding(nn.Module):
    """As in DINOv2: the table was learnt for 37 x 37 patches, behind one class token."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.class_token = mx.zeros((1, 1, WIDTH))
        self.positions = 0.02 * mx.random.normal((1, 1 + SIDE * SIDE, WIDTH))

    def positions_for(self, rows: int, columns: int) -> mx.array:
        # Channels come last, so PyTorch's two permutations are not needed.
        grid = self.positions[:, 1:].reshape(1, SIDE, SIDE, WIDTH)
        resized = mlxpool.interpolate(grid, size=(rows, columns), mode="bicubic")
        return mx.concatenate([self.positions[:, :1], resized.flatten(1, 2)], axis=1)

    def __call__(self, images: mx.array) -> mx.array:
        patches = self.patches(images)
        first = mx.broadcast_to(self.class_token, (len(images), 1, WIDTH))
        tokens = mx.concatenate([first, patches.flatten(1, 2)], axis=1)
        return tokens + self.positions_for(*patches.shape[1:3])


embedding = Embedding()
for height, width in [(224, 224), (518, 518), (364, 644)]:
    print(f"{height} x {width} pixels give", embedding(mx.zeros((1, height, width, 3))).shape)

# Each resized entry is a weighted mean of learnt ones, so the table can be fine-tuned at any size.
gradient = nn.value_and_grad(embedding, lambda: embedding.positions_for(26, 46)[:, 1:].sum())()[1]
print(f"the gradient is shared out among {gradient['positions'].sum().item() / WIDTH:.0f} patches")

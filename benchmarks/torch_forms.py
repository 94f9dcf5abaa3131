"""The calls of the workloads that PyTorch has no function for, as its users would write them.

Each takes the arguments of its namesake in mlxpool, with the channels as axis 1.
"""

import math

import torch
from torch.nn import functional


def masked_pool(x: torch.Tensor, mask: torch.Tensor, mode: str) -> torch.Tensor:
    if mode == "max":
        return x.masked_fill(~mask[:, None], -math.inf).max(2).values
    return (x * mask[:, None]).sum(2) / mask[:, None].sum(2)


def segment_pool(x: torch.Tensor, offsets: torch.Tensor, mode: str) -> torch.Tensor:
    return torch.segment_reduce(x, mode, offsets=offsets, unsafe=True)


def stats_pool(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x.mean(2), x.std(2)], 1)


def gem_pool(x: torch.Tensor, p: float | torch.Tensor) -> torch.Tensor:
    return x.float().clamp(min=1e-6).pow(p).mean((2, 3), keepdim=True).pow(1 / p).to(x.dtype)


def blur_pool2d(x: torch.Tensor) -> torch.Tensor:
    padded, channels = functional.pad(x, (1, 1, 1, 1), "reflect"), x.shape[1]
    taps = x.new_tensor([0.25, 0.5, 0.25])
    weight = torch.outer(taps, taps).repeat(channels, 1, 1, 1)
    return functional.conv2d(padded, weight, stride=2, groups=channels)


def fractional_max_pool2d(
    x: torch.Tensor, *sizes: int, _random_samples: torch.Tensor
) -> torch.Tensor:
    return functional.fractional_max_pool2d(x, *sizes, _random_samples=_random_samples.to(x.dtype))


def grid_sample(x: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    """Channels last, the grid's coordinates arrive as axis 1 too."""
    grid = grid if grid.shape[-1] == 2 else grid.movedim(1, -1)
    return functional.grid_sample(x, grid.to(x.dtype), align_corners=False)


def roi_align(
    x: torch.Tensor, boxes: torch.Tensor, *arguments: int, **options: int
) -> torch.Tensor:
    from torchvision import ops

    return ops.roi_align(x, boxes.to(x.dtype), *arguments, **options)

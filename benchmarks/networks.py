"""Small PyTorch networks of kinds that torchvision lacks. Each pools in its own way."""

import torch
import torch.nn.functional as F
from torch import nn


def _block(inputs: int, outputs: int, norm: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), norm, nn.LeakyReLU(0.1))


class UNet(nn.Module):
    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.down = _block(3, width, nn.InstanceNorm2d(width, affine=True))
        self.bottom = _block(width, 2 * width, nn.InstanceNorm2d(2 * width))
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.merge = _block(2 * width, width, nn.GroupNorm(2, width))
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skip = self.down(x)
        y = self.up(self.bottom(F.max_pool2d(skip, 2)))
        return self.head(self.merge(torch.cat([y, skip], 1)))


class SegNet(nn.Module):
    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.down = nn.ModuleList(_block(x, width, nn.BatchNorm2d(width)) for x in (3, width))
        self.up = nn.ModuleList(_block(width, y, nn.BatchNorm2d(y)) for y in (width, 2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        trail = []
        for block in self.down:
            x, indices = F.max_pool2d(block(x), 2, return_indices=True)
            trail.append(indices)
        for block, indices in zip(self.up, reversed(trail), strict=True):
            x = block(F.max_unpool2d(x, indices, 2))
        return x


class CRNN(nn.Module):
    """Reads a line of text that is 16 pixels high."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.features = nn.Sequential(
            _block(1, width, nn.BatchNorm2d(width)),
            nn.MaxPool2d(2),
            _block(width, width, nn.BatchNorm2d(width)),
            nn.MaxPool2d(2, (2, 1), (0, 1)),
        )
        self.lstm = nn.LSTM(4 * width, width, bidirectional=True)
        self.head = nn.Linear(2 * width, 11)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        columns = self.features(x).flatten(1, 2).permute(2, 0, 1)
        return self.head(self.lstm(columns)[0]).log_softmax(-1)


class XVector(nn.Module):
    """Embeds a speaker from 24 features a frame, by the mean and deviation over time."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        layers = [(24, 5, 1), (width, 3, 2), (width, 1, 1)]
        self.frames = nn.Sequential(
            *(
                nn.Sequential(nn.Conv1d(x, width, k, dilation=d), nn.ReLU(), nn.BatchNorm1d(width))
                for x, k, d in layers
            )
        )
        self.embedding = nn.Linear(2 * width, 8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.frames(x)
        return F.normalize(self.embedding(torch.cat([y.mean(2), y.std(2)], 1)))


class SentenceEncoder(nn.Module):
    """A BERT layer, and the mean over the tokens that are not 0."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(50, width), nn.Embedding(64, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, width))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = tokens != 0
        x = self.norms[0](self.words(tokens) + self.positions(torch.arange(tokens.shape[1])))
        q, k, v = self.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        x = self.norms[1](x + self.mix(attended.transpose(1, 2).flatten(2)))
        x = self.norms[2](x + self.mlp(x))
        weights = mask[..., None].to(x.dtype)
        return (x * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def _unit(inputs: int, outputs: int, dilation: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


def _halved(x: torch.Tensor) -> torch.Tensor:
    return F.max_pool2d(x, 2, ceil_mode=True)


def _resized(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return x if x.shape[2:] == like.shape[2:] else F.interpolate(x, like.shape[2:], mode="bilinear")


class _U(nn.Module):
    """Levels of encoders and decoders, where each decoder also reads its level's encoder."""

    def __init__(self, encoders: list[nn.Module], decoders: list[nn.Module], pools: int) -> None:
        super().__init__()
        self.encoders, self.decoders = nn.ModuleList(encoders), nn.ModuleList(decoders)
        self.pools = pools

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        """The deepest level first."""
        skips = []
        for level, encoder in enumerate(self.encoders):
            x = encoder(_halved(x) if 0 < level <= self.pools else x)
            skips.append(x)
        levels = [skips.pop()]
        for decoder, skip in zip(self.decoders, reversed(skips), strict=True):
            levels.append(decoder(torch.cat([_resized(levels[-1], skip), skip], 1)))
        return levels


class _ResidualU(nn.Module):
    """A depth of 0 is the block that dilates in place of pooling."""

    def __init__(self, inputs: int, depth: int) -> None:
        super().__init__()
        dilations = [1] * (depth - 1) + [2] if depth else [1, 2, 4, 8]
        encoders = [_unit(16 if level else 64, 16, d) for level, d in enumerate(dilations)]
        decoders = [_unit(32, 16, d) for d in dilations[-2:0:-1]] + [_unit(32, 64)]
        self.entry, self.u = _unit(inputs, 64), _U(encoders, decoders, max(depth - 2, 0))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.entry(x)
        return x + self.u(x)[-1]


class U2NetP(nn.Module):
    """The architecture of u2netp, the small U-2-Net."""

    def __init__(self) -> None:
        super().__init__()
        depths = [7, 6, 5, 4, 0, 0]
        encoders = [_ResidualU(64 if level else 3, depth) for level, depth in enumerate(depths)]
        self.u = _U(encoders, [_ResidualU(128, depth) for depth in depths[-2::-1]], 5)
        self.sides = nn.ModuleList(nn.Conv2d(64, 1, 3, padding=1) for _ in depths)
        self.merge = nn.Conv2d(len(depths), 1, 1)

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        sides = [_resized(side(y), x) for side, y in zip(self.sides, self.u(x), strict=True)]
        return [y.sigmoid() for y in (self.merge(torch.cat(sides, 1)), *sides)]

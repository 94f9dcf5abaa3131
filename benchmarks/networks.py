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

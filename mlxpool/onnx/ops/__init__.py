"""One short function for each ONNX op, grouped by topic.

A function takes inputs by position and attributes by keyword, under ONNX's names and with ONNX's
defaults. An argument that was an attribute before it became an input is accepted either way.
"""

from . import (
    activation,
    arithmetic,
    constants,
    convolution,
    indexing,
    matrices,
    normalization,
    pooling,
    reduction,
    resize,
    shapes,
)

__all__ = [
    "activation",
    "arithmetic",
    "constants",
    "convolution",
    "indexing",
    "matrices",
    "normalization",
    "pooling",
    "reduction",
    "resize",
    "shapes",
]

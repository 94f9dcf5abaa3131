"""ONNX for MLX: an importer for convolutional networks, and pooling for other importers."""

from . import ops, stored  # noqa: F401  (importing the ops fills CONVERTERS)
from .converter import CONVERTERS, Converter, register
from .model import Model, load
from .onnx2mlx_hook import hook
from .support import UnsupportedModelError

__all__ = ["CONVERTERS", "Converter", "Model", "UnsupportedModelError", "hook", "load", "register"]

stored.keep_retired_paths()

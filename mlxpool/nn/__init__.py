"""An `mlx.nn.Module` for every pooling function."""

from typing import TYPE_CHECKING

from mlxpool.nn.downsampling import *  # noqa: F403
from mlxpool.nn.regions import *  # noqa: F403
from mlxpool.nn.resizing import *  # noqa: F403
from mlxpool.nn.sequences import *  # noqa: F403
from mlxpool.nn.windows import *  # noqa: F403

if not TYPE_CHECKING:
    __all__ = sorted(name for name, value in globals().items() if isinstance(value, type))

"""Why a function runs unfused, and at which line of the user's code."""

import sys
from types import FrameType
from typing import NamedTuple

UNFUSED = "fuse leaves functions as they are"  # if any reliance on MLX that says so fails
LIBRARIES = {"mlx", "mlxpool", "numpy", *sys.stdlib_module_names}


class FusionWarning(RuntimeWarning):
    """A function that was given to `fuse` runs unfused. Its results are the same."""


class Unfusable(Exception):
    """The whole function has to run as it is. The message says why."""


class Line(NamedTuple):
    file: str
    number: int


class Refusal(NamedTuple):
    reason: str
    line: Line | None = None
    is_error: bool = False  # whether the function may raise it unfused too

    def __str__(self) -> str:
        return self.reason + (f" ({self.line.file}, line {self.line.number})" if self.line else "")


def is_users(frame: FrameType) -> bool:
    package = str(dict.get(frame.f_globals, "__name__")).partition(".")[0]
    return package not in LIBRARIES and not package.startswith("namedtuple_")


def users_line(frame: FrameType | None = None) -> Line | None:
    """The innermost line outside the libraries that led to `frame`, or else to the caller."""
    frame = frame or sys._getframe(1)
    while frame and not is_users(frame):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno) if frame else None

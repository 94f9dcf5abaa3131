"""Watches a traced function for what its copied surroundings cannot show."""

import dis
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb
from types import CodeType, FrameType
from typing import Any, NoReturn

import mlx.core as mx

from mlxpool.fusion.capture.mirror import Mirror
from mlxpool.fusion.capture.namespaces import Globals
from mlxpool.fusion.refusals import UNFUSED, Line, Refusal, Unfusable, is_users, users_line
from mlxpool.runtime.reliance import relies_on

# With these Python asks whether something is there. They come out the same on the real objects.
_QUESTIONS = (AttributeError, LookupError, StopIteration)
_EVALUATIONS = ("[eval]", "[async_eval]")


@relies_on("the words in which MLX refuses to evaluate a traced array", UNFUSED)
def evaluations_are_named() -> bool:
    try:
        mx.export_function(lambda event: None, lambda x: x * x.item(), mx.array(0))
    except ValueError as error:
        return str(error).startswith(_EVALUATIONS)
    return False


def _is_ours(frame: FrameType, package: str = "mlxpool.") -> bool:
    scope = frame.f_globals
    return type(scope) is dict and str(scope.get("__name__")).startswith(package)


class Watch:
    """An error counts even if the function catches it, since the trace may have caused it."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._ran: dict[CodeType, None] = {}  # of the user's
        self.last_return: Line | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous, collects = sys.gettrace(), gc.isenabled()
        gc.disable()  # a finaliser would pass for a part of the function
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)
            if collects:
                gc.enable()

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        frame.f_trace_lines = False
        if is_users(frame):
            self._ran[frame.f_code] = None
            # It is no copy, as when it is a method that was added to mx.array.
            if type(frame.f_globals) is not Globals and not _is_ours(frame.f_back or frame):
                reason = f"it calls `{frame.f_code.co_name}` in a way that fuse cannot follow"
                self._mirror.refusal = self._mirror.refusal or Refusal(reason, users_line(frame))
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return" and frame.f_code in self._ran:
            self.last_return = users_line(frame)
        elif event == "exception" and issubclass(argument[0], Exception):
            kind, error, traceback = argument
            is_theirs = type(frame.f_globals) is Globals and not issubclass(kind, _QUESTIONS)
            if is_theirs or (kind is ValueError and str(error).startswith(_EVALUATIONS)):
                self.failed(error, traceback)
        return self._on_event

    def failed(self, error: Exception, traceback: Any) -> NoReturn:
        *_, (frame, _) = walk_tb(traceback)
        refuse, line = self._mirror.refuse, users_line(frame)
        if isinstance(error, Unfusable):
            refuse(str(error), line)
        if str(error).startswith(_EVALUATIONS):
            refuse("it needs the contents of an array", line)
        if "Not implemented for CustomKernel" in str(error):
            refuse("it transforms a pool, or a function of MLX that fuse calls as a whole", line)
        # MLX's complaints about a call surface in our frames too, as one of these three.
        if _is_ours(frame, "mlxpool.fusion.") and not isinstance(
            error, ValueError | TypeError | RuntimeError
        ):
            self._mirror.fault = error
        refuse(f"tracing it raised {type(error).__name__}: {error}", line, is_error=True)

    def line_storing(self, name: Any) -> Line | None:
        """A line that assigns to a variable or an attribute of this name, in code that ran."""
        for code in self._ran:
            starts = {start: line for start, _, line in code.co_lines()}
            line = code.co_firstlineno
            for step in dis.get_instructions(code):
                line = starts.get(step.offset) or line
                if step.opname in ("STORE_ATTR", "STORE_GLOBAL") and step.argval == name:
                    return Line(code.co_filename, line)
        return None

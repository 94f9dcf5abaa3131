"""What the emulator raises, and how it points at the kernel's source."""

import re

# The file name under which tools see the source that MLX generates.
SOURCE_NAME = "kernel.metal"


class KernelError(RuntimeError):
    """The kernel would fail, or misbehave, on a Mac."""


class CompileError(KernelError):
    """The compiler rejected the kernel: a syntax, type or address-space error."""


class LintError(KernelError):
    """The kernel is valid C++ but uses something that Metal forbids."""


class RunError(KernelError):
    """A launch broke a limit, tripped a sanitizer or gave an unreliable result."""


def quote_source(report: str, source: str) -> str:
    """Follow each line of `report` that names a line of the kernel with that line's text."""
    source_lines = source.split("\n")
    quoted = []
    for line in report.splitlines():
        quoted.append(line)
        location = re.search(rf"{re.escape(SOURCE_NAME)}:(\d+)", line)
        if location and 0 < int(location[1]) <= len(source_lines):
            quoted.append(f"    | {source_lines[int(location[1]) - 1].strip()}")
    return "\n".join(quoted)

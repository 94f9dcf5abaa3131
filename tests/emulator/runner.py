"""Drive the sanitized process (host/main.cpp) and turn its dying words into a report."""

import atexit
import contextlib
import os
import re
import signal
import struct
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .buffers import Buffer
from .build import SANITIZERS
from .cache import cached, text_of
from .device import Device
from .errors import RunError
from .toolchain import run_clang

# A launch that computes for longer than this is taken for an endless loop.
CPU_SECONDS = 120

_ENVIRONMENT = {
    "ASAN_OPTIONS": "symbolize=0:detect_leaks=0:detect_stack_use_after_return=0",
    "UBSAN_OPTIONS": "symbolize=0:print_stacktrace=1",
}
_VERDICT = re.compile(
    r"(?<=^fault: ).*|AddressSanitizer: [\w-]+(?= on)|^(?:READ|WRITE) of size \d+"
    r"|(?<=runtime error: ).*|'\w+'.* <== Memory access.*",
    re.MULTILINE,
)


class Walk(NamedTuple):
    """One run over the grid."""

    backwards: bool = False
    # Fills threadgroup memory, and comes from inactive lanes.
    poison: int = 0
    # If not 0, only this many threadgroups run at each end of the grid.
    edge_groups: int = 0


class Result(NamedTuple):
    outputs: list[bytes]
    # For each buffer, one past the highest byte that the kernel touched.
    reaches: dict[str, int]


class Crash(RunError):
    """The runner stopped at a fault. `offsets` is the kernel's call stack, within its library."""

    def __init__(self, verdict: str, offsets: Sequence[str] = ()) -> None:
        super().__init__(verdict)
        self.offsets = offsets


def _compile_runner(program: Path) -> None:
    # The runner hosts the sanitizers' runtime but is not itself instrumented.
    object_file = program.with_suffix(".o")
    source = Path(__file__).parent / "host" / "main.cpp"
    flags = ("-std=c++17", "-O2", "-fno-exceptions", "-fno-omit-frame-pointer", "-fPIE")
    run_clang(*flags, "-c", source, "-o", object_file)
    run_clang(SANITIZERS, "-rdynamic", object_file, "-o", program, "-ldl")


class Runner:
    """One child process, started on demand and again after each fault."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def run(
        self,
        library: Path,
        buffers: Mapping[str, Buffer],
        grid: Sequence[int],
        threadgroup: Sequence[int],
        walk: Walk,
        device: Device,
    ) -> Result:
        path = os.fsencode(library)
        settings = (*walk, *device, CPU_SECONDS, len(buffers), len(path))
        request = [struct.pack("16Q", *grid, *threadgroup, *settings), path]
        for name, (contents, padding, origin, is_output, zeros) in buffers.items():
            sizes = (len(contents) + zeros, len(contents), padding, origin, is_output)
            request += [struct.pack("63sx5Q", f"`{name}`".encode(), *sizes), contents]
        reaches = struct.Struct(f"{len(buffers)}Q")

        with self._lock:
            process = self._process or self._start()
            try:
                # A runner that died early has said why on stderr.
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.writelines(request)
                    process.stdin.flush()
                read = process.stdout.read
                outputs = [read(len(b.contents)) for b in buffers.values() if b.is_output]
                ending = read(reaches.size)
                if len(ending) < reaches.size:
                    raise self._cause_of_death(library)
            except BaseException:
                # After an interrupt, too, the pipes are out of step.
                self._stop()
                raise
        return Result(outputs, dict(zip(buffers, reaches.unpack(ending), strict=True)))

    def _start(self) -> subprocess.Popen[bytes]:
        program = cached(text_of("runner.py", "host/*", "shim/interface.h"), _compile_runner)
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (closed in _stop)
        self._process = subprocess.Popen(
            [program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env=os.environ | _ENVIRONMENT,
        )
        return self._process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), self._stderr, process:
                process.kill()

    def _cause_of_death(self, library: Path) -> Crash:
        status = self._process.wait()
        if status == -signal.SIGVTALRM:
            return Crash(f"still running after {CPU_SECONDS} s: an endless loop?")
        self._stderr.seek(0)
        report = self._stderr.read().decode(errors="replace")
        verdict = "\n".join(_VERDICT.findall(report)) or f"exit status {status}: {report.strip()}"
        first_stack = re.search(r"(?:^ +#\d+ .*\n)+", report, re.MULTILINE)
        offsets = re.findall(rf"{library.name}\+(0x\w+)", first_stack[0] if first_stack else "")
        return Crash(verdict, offsets)

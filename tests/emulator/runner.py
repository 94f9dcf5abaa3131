"""Drive the sanitized process (runner.cpp) and turn its dying words into a report."""

import atexit
import contextlib
import os
import re
import signal
import struct
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from .buffers import Buffer
from .build import SANITIZERS
from .cache import cached, text_of
from .errors import SOURCE_NAME, RunError
from .toolchain import run_clang, run_tool

# A launch that computes for longer than this is taken for an endless loop.
CPU_SECONDS = 120

_ENVIRONMENT = {
    # Wide redzones catch an access that is a whole row out, not only one element.
    "ASAN_OPTIONS": "symbolize=0:detect_leaks=0:detect_stack_use_after_return=0:redzone=2048"
    ":quarantine_size_mb=16:malloc_context_size=0",
    "UBSAN_OPTIONS": "symbolize=0:print_stacktrace=1",
}


def _compile_runner(program: Path) -> None:
    # The runner hosts the sanitizers' runtime but is not itself instrumented.
    object_file = program.with_suffix(".o")
    source = Path(__file__).with_name("runner.cpp")
    run_clang("-std=c++17", "-O2", "-fno-exceptions", "-fPIE", "-c", source, "-o", object_file)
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
        buffers: Sequence[Buffer],
        grid: Sequence[int],
        threadgroup: Sequence[int],
        *,
        backwards: bool,
        poison: int,
    ) -> list[bytes]:
        """Run the grid once and return the outputs. `poison` fills threadgroup memory."""
        path = os.fsencode(library)
        settings = (backwards, poison, CPU_SECONDS, len(buffers), len(path))
        request = [struct.pack("11Q", *grid, *threadgroup, *settings), path]
        for contents, padding, origin, is_output in buffers:
            request += [struct.pack("4Q", len(contents), padding, origin, is_output), contents]

        with self._lock:
            process = self._process or self._start()
            try:
                # A runner that died early has said why on stderr.
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.writelines(request)
                    process.stdin.flush()
                outputs = [process.stdout.read(len(b.contents)) for b in buffers if b.is_output]
                if not process.stdout.read(1):
                    raise RunError(self._cause_of_death(library))
            except BaseException:
                # After an interrupt, too, the pipes are out of step.
                self._stop()
                raise
        return outputs

    def _start(self) -> subprocess.Popen[bytes]:
        program = cached(
            text_of("runner.py", "runner.cpp", "fiber.h", "interface.h"), _compile_runner
        )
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

    def _cause_of_death(self, library: Path) -> str:
        status = self._process.wait()
        if status == -signal.SIGVTALRM:
            return f"still running after {CPU_SECONDS} s: an endless loop?"
        self._stderr.seek(0)
        report = self._stderr.read().decode(errors="replace")
        return _summarize(report, library) or f"the runner exited with status {status}"


def _summarize(report: str, library: Path) -> str:
    """Keep a sanitizer's verdict and the kernel's stack frames, as source lines."""
    verdict = re.findall(
        r"AddressSanitizer: [\w-]+(?= on)|^(?:READ|WRITE) of size \d+|is located \d+ bytes .*region"
        r"|^.*runtime error: .*|'\w+'.* <== Memory access.*",
        report,
        re.MULTILINE,
    )
    if not verdict:
        return report.strip()
    first_stack = re.search(r"(?:^ +#\d+ .*\n)+", report, re.MULTILINE)
    offsets = re.findall(rf"{library.name}\+(0x\w+)", first_stack[0] if first_stack else "")
    frames = run_tool("addr2line", "-s", "-e", library, *offsets).splitlines()
    return "\n".join([*verdict, *(f"at {frame}" for frame in frames if SOURCE_NAME in frame)])

"""A content-addressed cache of build products, shared between processes."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from .toolchain import run_clang

# Every edit to a kernel orphans all its variants, so the least recently used files must go.
MAX_FILES = 8000


@functools.cache
def directory() -> Path:
    """Return the cache folder: MLXPOOL_EMULATOR_CACHE, or one in the user's cache."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = Path(os.environ.get("MLXPOOL_EMULATOR_CACHE") or user_cache / "mlxpool-emulator")
    path.mkdir(parents=True, exist_ok=True)
    # Another process may be pruning too.
    with contextlib.suppress(FileNotFoundError):
        newest_first = sorted(path.glob("*.built"), key=lambda file: -file.stat().st_mtime)
        for file in newest_first[MAX_FILES:]:
            file.unlink()
    return path


@functools.cache
def _compiler_version() -> str:
    return run_clang("--version")


@functools.cache
def text_of(*patterns: str) -> str:
    """Return these files of the emulator, for the key of a product that depends on them."""
    files = (file for pattern in patterns for file in sorted(Path(__file__).parent.glob(pattern)))
    return "".join(file.read_text() for file in files)


def cached(key: str, produce: Callable[[Path], object]) -> Path:
    """Return the file for `key`, calling `produce(path)` in a scratch folder if there is none."""
    digest = hashlib.sha256(f"{_compiler_version()}{key}".encode()).hexdigest()
    path = directory() / f"{digest[:32]}.built"
    try:
        os.utime(path)
    except FileNotFoundError:
        with tempfile.TemporaryDirectory(dir=directory()) as scratch:
            product = Path(scratch) / "product"
            produce(product)
            # Renaming is atomic, so a parallel worker never sees half a file.
            product.replace(path)
    return path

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
MAX_FILES = 3000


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
def _emulator_digest() -> bytes:
    """Hash the compiler's version and this package, which holds the shim, flags and lint."""
    digest = hashlib.sha256(run_clang("--version").encode())
    for file in sorted(Path(__file__).parent.iterdir()):
        if file.suffix in (".py", ".h", ".cpp"):
            digest.update(file.read_bytes())
    return digest.digest()


def cached(key: str, produce: Callable[[Path], object]) -> Path:
    """Return the file for `key`, calling `produce(path)` in a scratch folder if there is none."""
    digest = hashlib.sha256(_emulator_digest() + key.encode()).hexdigest()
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

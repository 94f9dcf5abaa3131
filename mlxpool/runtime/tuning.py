"""The tuning file: the choices that `mlxpool bench --save` found best, by GPU and class of job."""

import fcntl
import json
import math
import os
import sys
import tempfile
import warnings
from functools import cache
from pathlib import Path
from typing import Any

from mlxpool.schedules.job import Job
from mlxpool.schedules.launch import Choice, type_name
from mlxpool.schedules.variants import in_range

FORMAT = "mlxpool-tuning"
VERSION = 1


class TuningWarning(UserWarning):
    """Part of the tuning file cannot be used, and is ignored."""


class UnreadableTuning(ValueError):
    """The tuning file is damaged, or is not one that this release reads."""


def path() -> Path:
    if folder := os.environ.get("MLXPOOL_CACHE_DIR"):
        return Path(folder).expanduser() / "tuning.json"
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "mlxpool/tuning.json"


def job_class(job: Job) -> str:
    """Names the jobs that share a best choice. It is part of the file's format."""
    problem, reduction = job.problem, job.problem.reduction
    windows = "x".join(
        f"a{axis.out}" if axis.adaptive else f"k{axis.kernel}s{axis.stride}d{axis.dilation}"
        for axis in job.axes
    )
    row = job.axes[-1]
    channels = problem.channels if problem.channels < 32 else f"{math.gcd(problem.channels, 8)}n"
    parts = [
        reduction.kind + ("-split" if reduction.split_ties and job.task == "spread" else ""),
        job.task,
        type_name(problem.dtype).removesuffix("_t"),
        windows,
        f"channels={channels}",
        f"rows={math.gcd(row.size, 8)}n>{math.gcd(row.out, 8)}n",
        f"plane=4^{problem.plane.bit_length() // 2}",
        f"size=16^{math.prod(problem.full_shape).bit_length() // 4}",
    ]
    return " ".join(parts)


def _read(file: Path) -> dict[str, Any]:
    """The file's entries by GPU, unchecked."""
    try:
        document = json.loads(file.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise UnreadableTuning(f"it cannot be read as JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UnreadableTuning("it is not an mlxpool tuning file")
    if document.get("version") != VERSION:
        raise UnreadableTuning(
            f"it has format version {document.get('version')!r}, and this release reads {VERSION}"
        )
    gpus = document.get("gpus")
    if not isinstance(gpus, dict) or not all(isinstance(each, dict) for each in gpus.values()):
        raise UnreadableTuning('its "gpus" is not a table of entries for each GPU')
    return gpus


def _choice(entry: Any) -> Choice | None:
    try:
        choice = Choice(**entry)
    except TypeError:
        return None
    return choice if in_range(choice) else None


@cache
def saved(gpu: str) -> dict[str, Choice]:
    """The usable entries for one GPU. The file is read once a process."""
    try:
        entries = _read(path()).get(gpu, {})
    except UnreadableTuning as error:
        warnings.warn(f"Ignoring {path()}: {error}", TuningWarning, stacklevel=2)
        return {}
    choices = {name: _choice(entry) for name, entry in entries.items()}
    for name in (name for name, choice in choices.items() if choice is None):
        message = f"Ignoring {name!r} in {path()}: {entries[name]!r} is not a valid choice"
        warnings.warn(message, TuningWarning, stacklevel=2)
    return {name: choice for name, choice in choices.items() if choice}


def save(gpu: str, choices: dict[str, Choice]) -> Path:
    """Adds entries, keeping all others. A file that cannot be read is set aside, never lost."""
    file = path()
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            gpus = _read(file)
        except UnreadableTuning as error:
            handle, aside = tempfile.mkstemp(".json", "tuning-unreadable-", file.parent)
            os.close(handle)
            file.replace(aside)
            warnings.warn(f"Moved {file} to {aside}: {error}", TuningWarning, stacklevel=2)
            gpus = {}
        gpus.setdefault(gpu, {}).update({name: each._asdict() for name, each in choices.items()})
        draft = file.with_suffix(".draft")
        with draft.open("w", encoding="utf-8") as stream:
            json.dump({"format": FORMAT, "version": VERSION, "gpus": gpus}, stream, indent=1)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    saved.cache_clear()
    return file

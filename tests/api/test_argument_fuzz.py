"""Odd arguments give the reference's answer, or an error at the call that names the argument.

The cases run in a child process, so that a hang or a runaway allocation fails one test and no more.
For a longer run: python -m tests.api.test_argument_fuzz SEED CASES
"""

import collections
import contextlib
import inspect
import json
import math
import random
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import mlxpool
from mlxpool import reference
from mlxpool.api import functional
from mlxpool.core import limits

FUNCTIONS = [name for name in mlxpool.__all__ if name in vars(functional)]
ON_GPU = mx.default_device() == mx.gpu
CASES = 500 if ON_GPU else 3000
# Only a hang takes so much CPU time: a case needs milliseconds, or seconds to compile its kernels.
HANG_SECONDS = 30
MEMORY_CAP = 2**30
# A legal call can describe a result of many gigabytes. Making the call must still be quick.
LARGEST_EVALUATED = 2**19

NUMBERS = [0, 1, 2, 3, 7, 100, -1, -2, np.int8(2), np.uint64(3), np.int64(-1)]
HUGE = [10**4, 10**6, 2**31 - 1, 2**31, 2**32 + 2, 2**63, -(2**63), 10**30, 10**400]
AT_LIMITS = [
    limit + excess
    for limit in (limits.MAX_PADDING, limits.MAX_WINDOW, limits.MAX_AXIS)
    for excess in (0, 1)
]
FLOATS = [0.0, 0.5, 2.0, 2.5, -1.5, 1e300, math.nan, math.inf, -math.inf, np.float32(2)]
WRONG_TYPES = [None, True, False, "", "2", b"2", 2j, {}, {2}, int, np.array(2), mx.array(2)]
FLAGS = [True, False, 1, np.True_]
PLAUSIBLE = {
    **dict.fromkeys(["ceil_mode", "count_include_pad", "keepdims", "return_indices"], FLAGS),
    "padding": ["valid", "same", "SAME", "same_lower", "full", "same "],
    "layout": ["channels_first", "NCHW", "nhwc", "NcL", "NDHWC", "HWCN", "last"],
    "ties": ["first", "split", "SPLIT", "last"],
    "stream": [mx.cpu, mx.default_device(), mx.default_stream(mx.default_device()), "gpu"],
}
DTYPES = [mx.float16, mx.bfloat16, mx.int8, mx.uint8, mx.int64, mx.uint64, mx.bool_, mx.complex64]
TOLERANCES = {mx.float16: 4e-3, mx.bfloat16: 2e-2}
# An error may blame the argument that the odd one no longer agrees with.
WINDOW = {"kernel_size", "stride", "padding", "dilation"}
PARTNERS = {
    "x": {"kernel_size", "indices", "output_size"},
    "layout": {"x", "output_size"},
    **{name: WINDOW for name in WINDOW},
}


def odd_scalar(rng):
    return rng.choice(rng.choice([NUMBERS, NUMBERS, HUGE, AT_LIMITS, FLOATS, WRONG_TYPES]))


def odd_option(rng, name, rank):
    if name in PLAUSIBLE and rng.random() < 0.5:
        return rng.choice(PLAUSIBLE[name])
    if rng.random() < 0.5:
        return odd_scalar(rng)
    length = rng.choice([rank, rank, rank, 0, 1, rank + 1, rank + 2])
    entries = [rng.randint(1, 3) for _ in range(length)]
    if rng.random() < 0.1:
        return np.array(entries, rng.choice([np.int32, np.float32]))
    if entries:
        nested = tuple(odd_scalar(rng) for _ in range(rng.choice([2, 2, 0, 1, 3])))
        entries[rng.randrange(length)] = nested if rng.random() < 0.3 else odd_scalar(rng)
    return rng.choice([tuple, list])(entries)


def counting(shape, dtype):
    """Return scrambled small numbers. Floats lie in (1, 2), so float32 holds their powers."""
    counts = mx.array(np.arange(math.prod(shape)).reshape(shape) * 7 % 11 + 1)
    return (1 + counts / 16 if mx.issubdtype(dtype, mx.floating) else counts).astype(dtype)


def odd_array(rng, usual):
    shape = list(usual.shape)
    shape[rng.randrange(len(shape))] = rng.choice([0, 1])
    shapes = [tuple(shape), usual.shape[1:], usual.shape[2:], (1, *usual.shape), ()]
    return rng.choice(
        [
            counting(rng.choice(shapes), usual.dtype),
            counting(rng.choice(shapes), usual.dtype),
            counting(usual.shape, rng.choice([*DTYPES, mx.float32])),
            rng.choice([None, 1.0, "x", np.array(usual), usual.tolist()]),
        ]
    )


def draw_case(rng):
    """Return a function's name, its arguments, and the names of those that were made odd."""
    name = rng.choice(FUNCTIONS)
    rank = rng.randint(1, 3) if name.startswith("global") else int(name[-2])
    shape = (2, *(5, 4, 3)[:rank], 3)
    usual = {
        "x": counting(shape, mx.float32),
        "indices": counting(shape, mx.int32) - 2,
        "kernel_size": 2,
        "norm_type": 2,
        "output_size": 2,
    }
    parameters = inspect.signature(getattr(mlxpool, name)).parameters
    arguments = {key: usual[key] for key, p in parameters.items() if p.default is p.empty}
    odd = rng.sample(list(parameters), rng.choice([1, 1, 2]))
    if "padding" in parameters and rng.random() < 0.2:
        arguments["padding"] = "same"  # With it, a window of any size fits.
    for key in odd:
        is_array = key in ("x", "indices")
        arguments[key] = odd_array(rng, usual[key]) if is_array else odd_option(rng, key, rank)
    return name, arguments, odd


@contextlib.contextmanager
def cpu_time_limit(seconds):
    """End the process, even inside native code, once it has used this much CPU time."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def to_numpy(value):
    if not isinstance(value, mx.array):
        return value
    return np.array(value.astype(mx.float32) if value.dtype == mx.bfloat16 else value)


def call(name, arguments):
    """Return the call's refusal, or its results, evaluated unless they are very large."""
    try:
        results = getattr(mlxpool, name)(**arguments)
    except (ValueError, TypeError) as refusal:
        return refusal
    results = results if isinstance(results, tuple) else (results,)
    if results[0].size <= LARGEST_EVALUATED:
        mx.eval(results)
    return results


def check_case(name, arguments, odd):
    """Return how the case ended, or raise if that was not an acceptable way."""
    with cpu_time_limit(HANG_SECONDS):
        results = call(name, arguments)

    if isinstance(results, Exception):
        blamed = set(odd).union(*(PARTNERS.get(key, ()) for key in odd))
        assert blamed & set(re.findall(r"\w+", str(results))), f"unnamed argument: {results!r}"
        return "refused"
    if math.prod(max(size, 1) for size in results[0].shape) > LARGEST_EVALUATED:
        return "too large to compare"

    plain = {key: to_numpy(value) for key, value in arguments.items() if key != "stream"}
    expected = getattr(reference, name)(**plain)
    expected = expected if isinstance(expected, tuple) else (expected,)
    assert results[0].dtype == arguments["x"].dtype
    for actual, wanted in zip(results, expected, strict=True):
        assert actual.shape == wanted.shape, f"shape {actual.shape}, not {wanted.shape}"
        if wanted.dtype.kind == "f":
            rounded = to_numpy(mx.array(wanted.astype(np.float32)).astype(actual.dtype))
            assert_allclose(to_numpy(actual), rounded, rtol=TOLERANCES.get(actual.dtype, 1e-4))
        else:
            assert_array_equal(to_numpy(actual), wanted)
    return "answered"


def describe(name, arguments):
    def brief(value):
        if isinstance(value, mx.array):
            return f"<{value.dtype} {value.shape}>"
        return repr(value)[:80]

    return f"{name}({', '.join(f'{key}={brief(value)}' for key, value in arguments.items())})"


def peak_resident_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def cap_memory():
    """Make a runaway allocation fail. GPU drivers reserve too much address space to allow this."""
    if sys.platform == "linux" and not ON_GPU:
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY_CAP, in_use + MEMORY_CAP))
    mx.set_cache_limit(MEMORY_CAP // 16)


def fuzz(seed, cases):
    """Print each case to stderr before it runs, and a JSON report to stdout at the end."""
    mx.eval(mlxpool.max_pool1d(mx.ones((2, 1)), 2))  # Start-up is not charged to the first case.
    cap_memory()
    resident_at_start = peak_resident_bytes()
    rng = random.Random(seed)
    outcomes, failures = collections.Counter(), []
    for _ in range(cases):
        name, arguments, odd = draw_case(rng)
        print(describe(name, arguments), file=sys.stderr, flush=True)
        try:
            outcomes[check_case(name, arguments, odd)] += 1
        except Exception as error:
            reason = " ".join(str(error).split())[:300]
            failures.append(f"{describe(name, arguments)}: {type(error).__name__}: {reason}")
    peak_bytes = max(peak_resident_bytes() - resident_at_start, mx.get_peak_memory())
    report = {"outcomes": outcomes, "peak_bytes": peak_bytes, "failures": failures}
    print(json.dumps(report, indent=1))


def run_child(*arguments):
    command = [sys.executable, *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=900)


def test_odd_arguments_are_answered_or_refused_by_name():
    child = run_child("-m", "tests.api.test_argument_fuzz", 0, CASES)
    ending = "ran out of time" if child.returncode == -signal.SIGPROF else "crashed"
    assert child.returncode == 0, f"the last case {ending}:\n{child.stderr[-1000:]}"
    report = json.loads(child.stdout)
    assert not report["failures"], "\n".join(report["failures"])
    assert report["peak_bytes"] < MEMORY_CAP
    assert min(report["outcomes"]["answered"], report["outcomes"]["refused"]) > CASES // 10


def test_the_watchdog_ends_a_case_that_hangs():
    program = (
        "from tests.api.test_argument_fuzz import cpu_time_limit\n"
        "with cpu_time_limit(0.05): sum(range(10**10))"
    )
    assert run_child("-c", program).returncode == -signal.SIGPROF


if __name__ == "__main__":
    fuzz(*map(int, sys.argv[1:]))

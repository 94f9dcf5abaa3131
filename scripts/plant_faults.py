"""Plants faults in the Metal kernels' text, one at a time, and reports what catches each.

    python -m scripts.plant_faults [TEXT...]

The tests run with the first-use check switched off. That check is judged on an emulated GPU that,
like a real one, reports no race or stray access, so that it can go only by values.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from unittest import mock

import click
import mlx.core as mx
import pytest
from tabulate import tabulate

from mlxpool import KernelFailure
from mlxpool.metal import launcher
from mlxpool.runtime import first_use
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.tools.check.trials import Trial
from scripts.faults import FAULTS, Fault
from tests import emulator
from tests.mac import as_a_mac
from tests.records import EXAMPLES, assert_right
from tests.schedules.test_variants import check_without_nan
from tests.spy import launches
from tests.variant_cases import variant_case
from tests.views import misaligned

_PLANTED = "MLXPOOL_PLANTED_FAULT"
_EXAMPLE_TEST = "tests/ops/test_parity.py::test_examples_match_the_reference"
# For each of a fault's pools: its kind, its type, and the test of a variant.
_POOLS = {
    "max": ("max", mx.float16, "tests/schedules/test_variants.py::test_max"),
    "max32": ("max", mx.float32, "tests/schedules/test_variants.py::test_max_in_float32"),
    "avg": ("avg", mx.bfloat16, "tests/schedules/test_variants.py::test_average"),
    "sum": (
        "avg",
        mx.float32,
        "tests/metal/test_numerics.py::test_every_cell_of_a_long_sum_counts",
    ),
}


@contextlib.contextmanager
def planted(fault: Fault) -> Iterator[None]:
    intact, buffers = launcher.definition, launcher.argument_buffers

    def definition(*arguments):
        options = intact(*arguments)
        texts = {
            part: options[part].replace(fault.right, fault.wrong) for part in ("header", "source")
        }
        return options | texts

    def more_buffers(kernel):
        return buffers(kernel) + [range(0)] * fault.extra_buffers

    with mock.patch.multiple(launcher, definition=definition, argument_buffers=more_buffers):
        yield


@pytest.fixture(autouse=True, scope="session")
def _with_the_fault() -> Iterator[None]:
    """This module is also a plug-in of the pytest that it starts."""
    name = os.environ[_PLANTED]
    fault = planted(FAULTS[name]) if name else contextlib.nullcontext()
    with fault, mock.patch.object(first_use, "check", None):
        yield


def _selection(fault: Fault) -> str:
    test = _EXAMPLE_TEST if fault.example else _POOLS[fault.pool][2]
    return fault.tests or f"{test}[emulator-{fault.example or fault.variant}]"


def tests_fail(name: str, selections: Sequence[str]) -> bool:
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "scripts.plant_faults", *selections]
    run = subprocess.run(command, env=os.environ | {_PLANTED: name}, capture_output=True, text=True)
    if run.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise click.ClickException(f"pytest could not run:\n{run.stdout}{run.stderr}")
    return run.returncode == pytest.ExitCode.TESTS_FAILED


def _call(fault: Fault, backend: GpuBackend) -> None:
    if fault.example:
        record, case = EXAMPLES[fault.example]
        with launches(backend):
            assert_right(Trial(record, case, "float32", record.differentiable))
        return
    case, forced = variant_case(fault.variant, *_POOLS[fault.pool][:2])
    with launches(backend, forced):
        case.check_values()
        case.check_values(misaligned(replace(case, values="normal").input()))
        check_without_nan(case)
        if case.is_max:
            case.check_indices()
        case.check_gradient()


def outcome(fault: Fault, checked: bool) -> str:
    """What becomes of a user's call on a GPU that reports nothing, with or without the check."""
    check = mock.patch.object(first_use, "check", first_use.prove if checked else None)
    silent = emulator.emulating(emulator.Device(reports_faults=False))
    with check, silent, planted(fault), as_a_mac() as backend:
        try:
            _call(fault, backend)
        except KernelFailure:
            return "caught"
        except AssertionError:
            return "wrong values"
        except RuntimeError as error:
            return "does not run" if "RunError" in str(error) else "does not compile"
    return "none seen"


@click.command(help=__doc__)
@click.argument("texts", nargs=-1)
def main(texts: Sequence[str]) -> None:
    faults = {
        name: fault
        for name, fault in FAULTS.items()
        if not texts or any(text in f"{fault.kind} {name}" for text in texts)
    }
    if not faults:
        raise click.UsageError("no fault's name or kind holds that text")
    if tests_fail("", sorted({_selection(fault) for fault in faults.values()})):
        raise click.ClickException("the tests fail with no fault planted")
    rows, escaped = [], 0
    for name, fault in faults.items():
        caught = tests_fail(name, [_selection(fault)])
        effect = outcome(fault, checked=False) if fault.variant else "none on a Mac's small arrays"
        guarded = not effect.startswith("none") and outcome(fault, checked=True) == "caught"
        escaped += not (caught and (guarded or effect.startswith("none")))
        verdict = "" if effect.startswith("none") else "caught" if guarded else "MISSED"
        rows.append((fault.kind, name, "caught" if caught else "MISSED", effect, verdict))
        click.echo(", ".join(rows[-1]), err=True)
    click.echo(tabulate(rows, ("Kind", "Fault", "Tests", "Effect", "First-use check"), "github"))
    kinds = len({fault.kind for fault in faults.values()})
    click.echo(f"\n{len(rows)} faults of {kinds} kinds; {escaped} escaped.")
    raise SystemExit(escaped > 0)


if __name__ == "__main__":
    main()

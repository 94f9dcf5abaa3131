"""What holds for the text of every kernel. None of this compiles one."""

import re
from importlib.resources import files
from pathlib import Path

import pytest

from mlxpool.core.problem import Op
from mlxpool.metal import launcher
from mlxpool.schedules.planner import SCHEDULES
from mlxpool.schedules.tables import APPLE
from scripts.faults import FAULTS
from tests import catalogue

pytestmark = pytest.mark.xdist_group("catalogue")


@pytest.fixture(scope="module")
def plans():
    return catalogue.every_kernel(APPLE)


@pytest.fixture(scope="module")
def definitions(plans):
    kernels = {launch.kernel for planned in plans for launch in planned.plan.launches}
    return [launcher.definition(kernel, shuffles=lambda: True) for kernel in kernels]


def descendants(kind):
    return [each for child in kind.__subclasses__() for each in (child, *descendants(child))]


def test_the_catalogue_reaches_every_file_schedule_and_op(plans, definitions):
    text = "".join(each["header"] for each in definitions)
    metal = Path(str(files("mlxpool.metal")))
    assert [
        f.name for f in metal.rglob("*.metal") if f.read_text().split("\n")[0] not in text
    ] == []
    assert set(SCHEDULES) - {type(planned.choice) for planned in plans} == set()
    with_kernels = {
        op for op in descendants(Op) if "job" in vars(op) and op.__module__.startswith("mlxpool.")
    }
    reached = {kind for planned in plans for kind in type(planned.problem.op).__mro__}
    assert with_kernels - reached == set()


def test_names_at_program_scope_are_prefixed(definitions):
    """MLX opens the namespace `metal`, whose names grow with each release of macOS."""
    paragraphs = {part for each in definitions for part in each["header"].split("\n\n")}
    names = set()
    for text in paragraphs:
        names |= set(re.findall(r"^(?:struct|union|using|#define) (\w+)", text, re.MULTILINE))
        names |= set(re.findall(r"^POOL_(?:FN|CONSTANT) [^(=]*?(\w+)(?:\(| =)", text, re.MULTILINE))
    assert len(names) > 100
    assert [name for name in names if not name.lower().startswith("pool")] == []


def test_every_kernel_is_within_metals_limits(plans, definitions):
    for each in definitions:
        assert len(each["input_names"] + each["output_names"]) < launcher.MOST_BUFFERS
        assert (each["header"] + each["source"]).isascii()
    for launch in (launch for planned in plans for launch in planned.plan.launches):
        assert launch.threadgroup[0] <= 256
        assert launch.kernel.shared_bytes <= 32 * 1024


def test_arguments_are_in_constant_memory_unless_buffers_run_out(plans):
    launch = max(
        (planned.plan.launches[0] for planned in plans), key=lambda each: len(each.arguments)
    )
    spaces = re.findall(r"const (\w+) uint64_t\* arguments_", launcher.program(launch))
    assert len(spaces) > 1 and set(spaces) == {"constant"}

    kernel = launch.kernel
    crowded = kernel._replace(
        inputs=kernel.inputs[:1] * (30 - len(kernel.outputs)), view_strides=()
    )
    assert launcher.argument_buffers(crowded) == [range(len(kernel.arguments))]


def test_every_planted_fault_still_has_its_place(definitions):
    text = "".join(each["header"] + each["source"] for each in definitions)
    assert [name for name, fault in FAULTS.items() if fault.right not in text] == []

"""Everything that `mlxpool bench` knows by name."""

from mlxpool.tools.bench import blocks, family
from mlxpool.tools.bench.block import Block
from mlxpool.tools.bench.block_rows import BlockCalls, BlockRow
from mlxpool.tools.bench.calls import Calls
from mlxpool.tools.bench.workloads import WORKLOADS, Row

AnyRow = Row | BlockRow
AnyCalls = Calls | BlockCalls

BLOCK_GROUPS: dict[str, dict[str, Block]] = {"fused": blocks.BLOCKS, "family": family.BLOCKS}


def groups() -> dict[str, list[str]]:
    """A group's name stands for all its workloads."""
    return {"all": list(WORKLOADS), **{name: list(group) for name, group in BLOCK_GROUPS.items()}}


def named_row(name: str, layout: str, dtype_name: str) -> AnyRow:
    """A block has a layout of its own."""
    for group in BLOCK_GROUPS.values():
        if block := group.get(name):
            return BlockRow(name, block, dtype_name, block.batch)
    return Row(WORKLOADS[name], layout, dtype_name)


def calls_of(row: AnyRow) -> AnyCalls:
    return Calls(row) if isinstance(row, Row) else BlockCalls(row)

"""Collects one launch of any kernel: its traits, fields, buffers and grid."""

import math
from collections.abc import Collection, Mapping
from functools import cache, lru_cache

import mlx.core as mx

from mlxpool.core import limits
from mlxpool.core.job import Job, Part, Spec, type_name
from mlxpool.core.launch import Kernel, Launch
from mlxpool.core.windows.axes import ceil_div
from mlxpool.schedules.fields import Fields, Named

_MOST_THREADS_ACROSS = 2**31 - 1


def _constant(name: str, value: int | str | Named) -> str:
    if isinstance(value, tuple):
        members = "".join(f"    {_constant(*each)}\n" for each in value)
        return f"struct {name} {{\n{members}  }};"
    kind, text = ("bool", str(value).lower()) if isinstance(value, bool) else ("int", value)
    return f"POOL_CONSTANT {kind} {name} = {text};"


def _settled(values: Mapping[str, int | str]) -> Named:
    """A size may be a symbol, and what is compiled in needs its value."""
    return tuple((name, x if isinstance(x, int | str) else int(x)) for name, x in values.items())


# Text is written once for a kernel, since a model may bring new sizes at every call.
@lru_cache(maxsize=512)
def _declarations(sources: tuple[str, ...], types: Named, constants: Named) -> str:
    spelt = ((name, kind if isinstance(kind, str) else type_name(kind)) for name, kind in types)
    lines = [f"typedef {kind} {name};" for name, kind in spelt]
    traits = "".join(f"  {line}\n" for line in lines + [_constant(*each) for each in constants])
    return "\n".join([*sources, f"struct PoolKernel {{\n{traits}}};\n"])


@cache
def identity(values: str) -> Part:
    return Part(f"PoolIdentity<{values}>", ("transforms/identity",))


class Builder(Fields):
    """Starts with the job's parts and buffers, but for those that this launch goes `without`."""

    results = "float"  # the type of what the kernel hands to its store

    def __init__(self, job: Job, kind: str = "", without: Collection[str] = ()) -> None:
        """The kernel's structs are Pool<kind>Params and Pool<kind>Buffers."""
        super().__init__()
        self.job = job
        self.params, self.buffers = f"Pool{kind}Params", f"Pool{kind}Buffers<PoolKernel>"
        self.detour = job.reducer.detour
        self.registers = 0
        self.trusted_lanes = self.widest_load = 1
        self.scalars: Collection[str] = ()  # as `Kernel.scalars`, besides the inputs with no axes
        self.view_strides: dict[str, int] = {}
        self.files: list[str] = []
        self._sources: list[str] = []
        self._types: dict[str, mx.Dtype | str] = {"Source": job.source, "Target": job.target}
        self._constants: dict[str, int | str | Named] = {}
        self._reads: dict[str, tuple[str, Spec]] = {}
        self._writes: dict[str, tuple[str, Spec]] = {}
        for bind, buffers in ((self.read, job.reads), (self.write, job.writes)):
            for name, spec in buffers:
                if name not in without:
                    bind(name, spec)
        if job.reducer.part.struct:
            self.part(job.role, job.reducer.part)
        self.part("load", job.load or identity("Source"))
        self.part("store", job.store or identity(self.results))

    def types(self, **types: mx.Dtype | str) -> None:
        """Names types in the struct PoolKernel."""
        self._types.update(types)

    def constants(self, **values: int | str) -> None:
        self._constants.update(_settled(values))

    def nested(self, name: str, /, **values: int) -> None:
        self._constants[name] = _settled(values)

    def read(self, pointer: str, spec: Spec, buffer: str | None = None) -> None:
        """Points `b.<pointer>` at one of the plan's buffers, by default that of the same name."""
        self._reads[f"b.{pointer}"] = (buffer or pointer, spec)

    def write(self, pointer: str, spec: Spec, buffer: str | None = None) -> None:
        self._writes[f"b.{pointer}"] = (buffer or pointer, spec)

    def part(self, role: str, part: Part) -> None:
        """Makes the part `b.<role>`, and its struct `PoolKernel::<Role>`."""
        self._types[role.capitalize()] = part.struct
        self.files += part.files
        self._sources += [part.source] if part.source else []
        for name, value in part.fields:
            self.field(f"b.{role}.{name}", value)

    def _needs_wide_index(self, threads: int) -> bool:
        """Whether offsets outgrow 32 bits, which costs time on any GPU."""
        specs = (*self._reads.values(), *self._writes.values())
        largest = max(math.prod(spec.shape) for _, spec in specs)
        return max(self.job.furthest, self.job.headroom * largest, threads) > limits.MAX_AXIS

    def cover(self, entry: str, file: str, threads: int, threadgroup: int) -> Launch:
        """A launch of at least so many threads, each of which works alone."""
        return self.launch(entry, file, ceil_div(threads, threadgroup), threadgroup)

    def launch(
        self,
        entry: str,
        file: str,
        groups: int,
        threadgroup: int,
        shared_bytes: int = 0,
    ) -> Launch:
        """`entry` is a function in metal/schedules/<file>.metal."""
        kernel = Kernel(
            entry,
            tuple(dict.fromkeys([*self.files, f"schedules/{file}"])),
            _declarations((*self._sources,), (*self._types.items(),), (*self._constants.items(),)),
            self.params,
            self.buffers,
            *self.as_text(),
            tuple((pointer, spec.dtype) for pointer, (_, spec) in self._reads.items()),
            tuple((pointer, spec.dtype) for pointer, (_, spec) in self._writes.items()),
            self._needs_wide_index(groups * threadgroup),
            shared_bytes,
            max(threadgroup, 256),
            self.detour,
            tuple(self.view_strides.items()),
            self.registers,
            self.trusted_lanes,
            self.widest_load,
            tuple(x for x, (_, spec) in self._reads.items() if not spec.shape or x in self.scalars),
        )
        # Whole groups only, and in two dimensions when one would overflow 32 bits.
        grid_rows = ceil_div(groups, _MOST_THREADS_ACROSS // threadgroup)
        return Launch(
            kernel,
            tuple(self._arguments.values()),
            tuple(buffer for buffer, _ in self._reads.values()),
            tuple(self._writes.values()),
            (ceil_div(groups, grid_rows) * threadgroup, grid_rows, 1),
            (threadgroup, 1, 1),
        )

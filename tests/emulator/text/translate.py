"""Rewrite the few Metal constructs that no macro can turn into C++."""

import re
from typing import NamedTuple

from ..errors import CompileError

_PARAMETER = re.compile(r"^  (.+?)([*&]?) (\w+) \[\[(buffer\(\d+\)|\w+)\]\]", re.MULTILINE)
_INSTANTIATION = re.compile(r"^template \[\[host_name.*decltype\((.*?)\) .*;$", re.MULTILINE)
_THREADGROUP_VARIABLE = re.compile(
    r"\bthreadgroup\s+(?P<type>[\w:\s]+?(?:<[^;=*&()]*>)?)\s*\b(?P<name>\w+)\s*"
    r"(?P<bounds>(?:\[[^;\]]*\])*)\s*;"
)
_MODULUS = re.compile(r"%(?!=)")
# The members of `emulator::Thread`.
_THREAD_ATTRIBUTES = {
    "thread_index_in_threadgroup",
    "thread_index_in_simdgroup",
    "threads_per_simdgroup",
    "simdgroup_index_in_threadgroup",
    "simdgroups_per_threadgroup",
    "thread_position_in_grid",
    "thread_position_in_threadgroup",
    "threadgroup_position_in_grid",
    "threadgroups_per_grid",
    "threads_per_grid",
    "threads_per_threadgroup",
    "dispatch_threads_per_threadgroup",
}


class Parameter(NamedTuple):
    type: str
    indirection: str
    name: str
    attribute: str

    @property
    def is_buffer(self) -> bool:
        return self.attribute.startswith("buffer")


def parameters(source: str) -> list[Parameter]:
    """Return the parameters of the signature that MLX wrote, buffers first and in order."""
    start = source.rindex("[[kernel]] void ")
    signature = source[start : source.find(") {\n", start)]
    return [Parameter(*match) for match in _PARAMETER.findall(signature)]


def entry_name(source: str) -> str:
    return source.rpartition("[[kernel]] void ")[2].partition("(")[0]


def to_cpp(name: str, source: str, preprocessed: str) -> str:
    """Return C++ that defines the kernel and `emulator_entry`, with line numbers kept."""
    header, _, body = preprocessed.rpartition("[[kernel]] void ")
    body = _THREADGROUP_VARIABLE.sub(_allocate_from_runner, _INSTANTIATION.sub("", body))
    code = _MODULUS.sub("% emulator::Modulo() %", f"{header}void {body}")
    instantiation = _INSTANTIATION.search(source)
    callee = instantiation[1] if instantiation else name
    arguments = ", ".join(_argument(*item) for item in enumerate(parameters(source)))
    return (
        f"{code}\n"
        '#line 1 "entry"\n'
        'extern "C" void emulator_entry(EMULATOR_ENTRY_PARAMETERS) {\n'
        f"  {callee}({arguments});\n"
        "}\n"
    )


def _allocate_from_runner(variable: re.Match[str]) -> str:
    """Turn `threadgroup T name[N];` into a reference to memory that the whole group shares."""
    name, alias = variable["name"], f"emulator_type_of_{variable['name']}"
    declaration = (
        f"typedef {variable['type']} {alias}{variable['bounds']}; threadgroup {alias}& {name} = "
        f"*(threadgroup {alias}*)emulator_threadgroup_memory({variable.start()}, sizeof({alias}));"
    )
    return declaration.replace("\n", " ") + "\n" * variable[0].count("\n")


def _argument(index: int, parameter: Parameter) -> str:
    if parameter.is_buffer:
        pointer = f"({parameter.type}*)buffers[{index}]"
        return f"*{pointer}" if parameter.indirection == "&" else pointer
    if parameter.attribute not in _THREAD_ATTRIBUTES:
        raise CompileError(f"the emulator does not model `{parameter.attribute}`")
    value = f"self->{parameter.attribute}"
    return f"uint3{{{value}[0], {value}[1], {value}[2]}}" if parameter.type == "uint3" else value

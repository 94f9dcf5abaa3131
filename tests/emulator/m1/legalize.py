"""Respells LLVM's text, so that it is optimized as Metal's would be and Mesa can take it."""

import re

_LOAD = re.compile(r"(%[\w.]+) = load i(16|32|64), (ptr [^,]*), align ([124])\b.*")
_STORE = re.compile(r"store i(16|32|64) ([^,]+), (ptr [^,]*), align ([124])\b.*")
_LOCAL_LOAD = re.compile(r"(%[\w.]+) = load i64, ptr (%[\w.]+),.*")
_LOCAL_STORE = re.compile(r"store i64 ([^,]+), ptr (%[\w.]+),.*")


def for_the_optimizer(code: str) -> str:
    # SPIR's data layout names no native integers, and the optimizer would make them of any width.
    code = re.sub(r'(target datalayout = ".*)"', r'\1-n16:32"', code, count=1)
    # OpenCL copies structs through a generic address space, which Metal lacks. As the default
    # space, it keeps no local from a register, and LLVM can infer the others.
    code = code.replace(" addrspace(4)", "")
    return re.sub(r"addrspacecast (ptr \S+ to ptr)$", r"bitcast \1", code, flags=re.MULTILINE)


def for_mesa(code: str) -> str:
    code = re.sub(r", !llvm.loop !\d+", "", code)
    # SPIR-V has no integers of a few bits. As bytes they lack a mask, which is one instruction.
    code = re.sub(r"(?<![\w.%])i[2-7]\b", "i8", code)
    # Copies of small structs become 64-bit moves. Where two overlap, a local would stay in memory.
    code = _LOCAL_STORE.sub(_store_words, _LOCAL_LOAD.sub(_load_words, code))
    # Mesa cannot pack an integer that is less aligned than its size, so that goes as a vector.
    return _STORE.sub(_store_in_parts, _LOAD.sub(_load_in_parts, code))


def _load_words(load: re.Match[str]) -> str:
    (result, pointer), name = load.groups(), f"%words{load.start()}"
    return f"""{name}.next = getelementptr i32, ptr {pointer}, i32 1
        {name}.low = load i32, ptr {pointer}
        {name}.high = load i32, ptr {name}.next
        {name}.half = insertelement <2 x i32> poison, i32 {name}.low, i32 0
        {name} = insertelement <2 x i32> {name}.half, i32 {name}.high, i32 1
        {result} = bitcast <2 x i32> {name} to i64"""


def _store_words(store: re.Match[str]) -> str:
    (value, pointer), name = store.groups(), f"%split{store.start()}"
    return f"""{name}.next = getelementptr i32, ptr {pointer}, i32 1
        {name} = bitcast i64 {value} to <2 x i32>
        {name}.low = extractelement <2 x i32> {name}, i32 0
        {name}.high = extractelement <2 x i32> {name}, i32 1
        store i32 {name}.low, ptr {pointer}
        store i32 {name}.high, ptr {name}.next"""


def _load_in_parts(load: re.Match[str]) -> str:
    result, bits, pointer, alignment = load.groups()
    each, name = 8 * int(alignment), f"%loaded{load.start()}"
    if each >= int(bits):
        return load[0]
    vector, so_far = f"<{int(bits) // each} x i{each}>", "0"
    lines = [f"{name} = load {vector}, {pointer}, align {alignment}"]
    for i in range(int(bits) // each):
        lines += [
            f"{name}.part{i} = extractelement {vector} {name}, i32 {i}",
            f"{name}.wide{i} = zext i{each} {name}.part{i} to i{bits}",
            f"{name}.placed{i} = shl i{bits} {name}.wide{i}, {i * each}",
            f"{name}.{i} = or i{bits} {name}.placed{i}, {so_far}",
        ]
        so_far = f"{name}.{i}"
    return "\n".join([*lines, f"{result} = or i{bits} {so_far}, 0"])


def _store_in_parts(store: re.Match[str]) -> str:
    bits, value, pointer, alignment = store.groups()
    each, name = 8 * int(alignment), f"%stored{store.start()}"
    if each >= int(bits):
        return store[0]
    vector = f"<{int(bits) // each} x i{each}>"
    return (
        f"{name} = bitcast i{bits} {value} to {vector}\n"
        f"store {vector} {name}, {pointer}, align {alignment}"
    )

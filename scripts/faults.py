"""The faults that plant_faults.py plants: each replaces some text in the Metal source."""

from typing import NamedTuple


class Fault(NamedTuple):
    kind: str
    right: str
    wrong: str
    # A variant of tests/variant_cases.py that runs this text, and a pool of plant_faults.py.
    variant: str = "vector"
    pool: str = "max"
    # Where to look for a test that fails, if not among that variant's.
    tests: str = ""
    extra_buffers: int = 0


_BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
_ALIGNMENT = "tests/metal/test_alignment.py"
_HUGE = "tests/metal/test_huge_arrays.py"
_UNPOOLING = "tests/ops/test_unpooling.py"

FAULTS = {
    "no barrier at all": Fault("barrier", _BARRIER, "", "staged-planes"),
    "mem_none": Fault("barrier", "mem_threadgroup)", "mem_none)", "staged-planes"),
    "no barrier before copying out": Fault(
        "barrier", "pool_barrier();\n  pool_stage_out", "pool_stage_out", "staged-planes"
    ),
    "no barrier in the team's tree": Fault(
        "barrier", "      }\n      pool_barrier();", "      }", "reduce", "avg"
    ),
    "a barrier under a branch": Fault(
        "barrier",
        "      }\n      pool_barrier();",
        "      }\n      if (gives) pool_barrier();",
        "reduce",
    ),
    "scatter with no device fence": Fault(
        "barrier", "mem_flags::mem_device", "mem_flags::mem_none", "", tests=_UNPOOLING
    ),
    "a chunk past the array's end": Fault(
        "out of bounds",
        "from + copy.length + CHUNK <= copy.array_length",
        "true",
        "staged-planes",
    ),
    "one cell too many": Fault(
        "out of bounds", "uint(position) < uint(size)", "uint(position) <= uint(size)", pool="avg"
    ),
    "one sample too many": Fault(
        "out of bounds", "tile.sample >= p.samples", "tile.sample > p.samples"
    ),
    "a store past the row's end": Fault(
        "out of bounds", "ahead < p.w.target;", "ahead <= p.w.target;", "vector-dense", "avg"
    ),
    "threadgroup memory as device": Fault(
        "address space", "(threadgroup Total*)(t.memory", "(device Total*)(t.memory", "reduce"
    ),
    "a pointer with none": Fault(
        "address space",
        "threadgroup E* stage = rows.data;",
        "E* stage = rows.data;",
        "staged-planes",
    ),
    "an array as constant": Fault(
        "address space",
        "const device typename K::Source* source",
        "constant typename K::Source* source",
    ),
    "a double": Fault("type", "const float more = total", "const double more = total"),
    "a long long": Fault("type", "typedef long pool_long;", "typedef long long pool_long;"),
    "float to bfloat with no cast": Fault(
        "type", "= E(exact.lane[i]);", "= exact.lane[i];", pool="avg"
    ),
    "an aligned vector": Fault(
        "alignment", "typedef packed_##Word##WIDTH Packed;", "typedef Word##WIDTH Packed;"
    ),
    "an entry that forgets an operand": Fault(
        "alignment",
        " | pool_misalignment<POOL_TRUSTED_LANES>(load_operand1)",
        "",
        "",
        tests=_ALIGNMENT,
    ),
    "a wary load that trusts": Fault("alignment", " && !pool_is_wary()", "", "", tests=_ALIGNMENT),
    "a mask read where its tokens are aligned": Fault(
        "alignment",
        "pool_load_anywhere<N>(b.weights",
        "pool_load_aligned<N>(b.weights",
        "",
        tests=_ALIGNMENT,
    ),
    "over 32 KB": Fault("threadgroup memory", "uint4 memory[", "uint4 memory[2048 + ", "reduce"),
    "too little": Fault(
        "threadgroup memory", "uint4 memory[", "uint4 memory[-128 + ", "staged-planes"
    ),
    "over 31 buffers": Fault("buffers", "", "", extra_buffers=31),
    "a variable named kernel": Fault("reserved name", "CORE", "kernel"),
    "a variable named half": Fault("reserved name", "kept", "half", "reduce"),
    "a name from MLX's prelude": Fault("reserved name", "PoolRange", "Limits"),
    "a window one tap short": Fault(
        "off by one",
        "(a.taps - 1) * a.dilation + 1, a.size",
        "(a.taps - 1) * a.dilation, a.size",
        "direct",
    ),
    "adaptive windows rounded down": Fault(
        "off by one", "begin + whole + parts.value - 1", "begin + whole", "reduce", "avg"
    ),
    "a divisor one too high": Fault(
        "off by one", "(taps.end - taps.begin - 1) /", "(taps.end - taps.begin) /", pool="avg"
    ),
    "the first part left out": Fault(
        "off by one", "int part = me.lane;", "int part = me.lane + 1;", "reduce-parts", "sum"
    ),
    "a gradient one window short": Fault(
        "off by one", "a.by_stride) + 1, a.out)", "a.by_stride), a.out)", "direct", "avg"
    ),
    "a maximum that drops NaN": Fault(
        "NaN", "> a.lane[i] || metal::isnan(float(b.lane[i]))", "> a.lane[i]"
    ),
    "an index that ignores NaN": Fault(
        "NaN", " | pool_is_nan(float(later))", "", "interleaved", "max32"
    ),
    "packed taps that count up": Fault("ties", "? taps - int(tap) :", "? int(tap) :"),
    "a maximum that starts at 0": Fault(
        "starting value", "GREATEST ? pool_lowest(like)", "GREATEST ? E(0.0f)", "direct"
    ),
    "padding that counts as 0": Fault(
        "starting value", "Source(K::Reducer::neutral()) :", "Source(0.0f) :", "chunked"
    ),
    "the last of equals wins": Fault(
        "ties", "GREATEST ? a > b", "GREATEST ? a >= b", "interleaved", "max32"
    ),
    "a team merges out of order": Fault(
        "ties", "x.tap < y.tap ?", "true ?", "reduce-narrow", "max32"
    ),
    "a sum in half precision": Fault(
        "precision",
        "{ return a + b; }",
        "{ return float(bfloat16_t(a + b)); }",
        "reduce-parts",
        "sum",
    ),
    "a shuffle from the wrong lane": Fault(
        "shuffle", "ushort(delta))", "ushort(delta + 1))", "reduce-chunked", "avg"
    ),
    "a shuffle across SIMD groups": Fault(
        "shuffle", "team.shuffles && lanes", "lanes", "reduce", "avg"
    ),
    "32-bit offsets in unpooling": Fault(
        "32-bit offset",
        "static POOL_FN pool_index offset(",
        "static POOL_FN uint offset(",
        "",
        tests=_HUGE,
    ),
    "32-bit target offsets": Fault(
        "32-bit offset",
        "pool_index pool_target_offset(",
        "uint pool_target_offset(",
        "",
        tests=_HUGE,
    ),
    "32-bit rows": Fault(
        "32-bit offset", "typedef pool_index Index;", "typedef uint Index;", "", tests=_HUGE
    ),
}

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
    # In place of a variant and a pool: an example of tests/records.py. It need not reach this
    # text if `tests` does, and then shows no effect.
    example: str = ""


_BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
_ALIGNMENT = "tests/metal/test_alignment.py"
_HUGE = "tests/metal/test_huge_arrays.py"
_UNPOOLING = "tests/ops/test_unpooling.py"
_RESIZING = "tests/schedules/test_resizing.py::test_a_schedule_over_many_sizes"
_FUSED = "tests/fusion/test_kernels.py::"
_SUMS = "tests/schedules/test_repeatable_sums.py::"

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
        "alignment", "typedef packed_##Word##WIDTH Packed;", "typedef Word##WIDTH Packed;", "reduce"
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
    "median: a network one level short": Fault(
        "off by one", "level < LEVELS;", "level < LEVELS - 1;", example="median_pool-0"
    ),
    "median: the last of equals": Fault(
        "ties", "lane)) < median;", "lane)) <= median;", example="median_pool-1"
    ),
    "resize: a cubic's far taps as near ones": Fault(
        "weights",
        "x < 1.0f ? pool_cubic_near",
        "x < 2.0f ? pool_cubic_near",
        example="interpolate-1",
    ),
    "resize: a gradient one point short": Fault(
        "off by one",
        "point - 1) >= knot) point--;",
        "point - 1) > knot) point--;",
        example="interpolate-0",
    ),
    "resize: no barrier before unstaging": Fault(
        "barrier",
        "pool_barrier();\n    pool_unstage(",
        "pool_unstage(",
        example="interpolate-1",
        tests=f"{_RESIZING}[emulator-planes]",
    ),
    "resize: no barrier before gathering across": Fault(
        "barrier",
        "pool_barrier();\n    pool_gather_across(",
        "pool_gather_across(",
        example="interpolate-0",
    ),
    "points: a reflection that never turns back": Fault(
        "weights",
        "(back ? span - rest : rest)",
        "(rest)",
        example="grid_sample-1",
        tests="tests/api/test_points.py::test_points_outside_the_map_follow_the_padding",
    ),
    "points: a slope without its point's weight": Fault(
        "weights",
        "slopes.of[a] *= point.weight;",
        "slopes.of[a] *= 1.0f;",
        example="deformable_attention-0",
    ),
    "points: a crowd's first points left out": Fault(
        "off by one",
        "first - all.begin < p.block ? all.begin : first;",
        "first;",
        example="grid_sample-0",
        tests=f"{_SUMS}test_crowded_cells_among_others_in_several_tiles",
    ),
    "sort: no barrier after counting": Fault(
        "barrier",
        "keys[i]), 1);\n    }\n  }\n  pool_barrier();",
        "keys[i]), 1);\n    }\n  }",
        example="scatter_pool-0",
    ),
    "sort: equal keys in reverse": Fault(
        "ties",
        "peers & ((1u << lane) - 1)",
        "peers >> lane >> 1",
        example="scatter_pool-1",
        tests=f"{_SUMS}test_the_sort_is_stable_through_passes_and_blocks",
    ),
    "sort: a start one entry early": Fault(
        "off by one", "low[i] + int(keys[low[i]] < key);", "low[i];", example="scatter_pool-0"
    ),
    "strips: a row past the window's end": Fault(
        "off by one", "if (j > 0 && h >= rows.end) continue;", "", "wide-strips", "avg"
    ),
    "separable: a winner one row down": Fault(
        "off by one",
        "uint8_t(winner.h - pool_first_tap(p.h, window.h))",
        "uint8_t(winner.h + 1 - pool_first_tap(p.h, window.h))",
        tests="tests/ops/test_saved_winners.py::test_a_gradient_reaches_the_last_row_of_a_tall_window",
    ),
    "pair: padding that counts for the second": Fault(
        "starting value",
        "if (!real) other = V(B::neutral());",
        "",
        tests=f"{_FUSED}test_a_pair_of_pools",
    ),
    "slice: a row that is one cell short": Fault(
        "off by one",
        "(size - 1) * cut.step + 1 + cut.after",
        "(size - 1) * cut.step + cut.after",
        tests=f"{_FUSED}test_a_sweep_reads_slices_in_place",
    ),
    "chain: a gradient sent to the mirrored column": Fault(
        "off by one",
        "uint(Link::left - j)",
        "uint(Link::left + j)",
        tests=f"{_FUSED}test_the_gradient_of_a_chain",
    ),
    "softmax: a mass that is not rescaled": Fault(
        "weights",
        "a.mass * of_a + b.mass * of_b",
        "a.mass + b.mass * of_b",
        example="softmax_pool-0",
    ),
    "softmax: a peak that starts at 0": Fault(
        "starting value",
        "State{-3.40282347e38f, 0.0f, 0.0f}",
        "State{0.0f, 0.0f, 0.0f}",
        example="scatter_softmax-0",
        tests="tests/api/test_groups.py::test_a_softmax_by_id_takes_huge_logits_and_groups_of_nothing",
    ),
}

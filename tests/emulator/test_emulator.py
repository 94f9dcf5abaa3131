"""The emulator runs correct kernels as a Mac would, and names the fault in broken ones."""

import re

import mlx.core as mx
import numpy as np
import pytest

from tests.emulator import (
    Device,
    Rehearsal,
    build,
    emulating,
    metal_kernel,
    runner,
    toolchain,
)

pytestmark = pytest.mark.emulated

FLOATS = [mx.float32, mx.float16, mx.bfloat16]
INTEGERS = [mx.int8, mx.uint8, mx.int16, mx.uint16, mx.int32, mx.uint32, mx.int64, mx.uint64]
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
COUNT = (
    "atomic_fetch_add_explicit((threadgroup metal::atomic_uint*)s, 1, metal::memory_order_relaxed)"
)
LANES = "template <typename E, int N> struct lanes { E lane[N]; };"


def lazy(
    body,
    x=None,
    *,
    header="",
    dtype=mx.float32,
    size=64,
    contiguous=True,
    make=metal_kernel,
    **overrides,
):
    """Run `body` with one thread `i` for each element of `x`, writing `y` of the same type `T`."""
    x = mx.arange(size).astype(dtype) if x is None else x
    source = f"uint i = thread_position_in_grid.x;\n{body}"
    kernel = make("test", ["x"], ["y"], source, f"{header}\n", contiguous)
    arguments = {
        "inputs": [x],
        "output_shapes": [x.shape],
        "output_dtypes": [x.dtype],
        "template": [("T", x.dtype)],
        "grid": (x.size, 1, 1),
        "threadgroup": (64, 1, 1),
    }
    return kernel(**arguments | overrides)[0]


def launch(*arguments, **options):
    y = lazy(*arguments, **options)
    mx.eval(y)
    return y


def fault(kind, cause):
    return pytest.raises(RuntimeError, match=f"(?s)^{kind}: .*{cause}")


def case(name, body, cause=None, **options):
    return pytest.param(body, cause, options, id=name)


# Correct kernels

DIALECT = f"""
#include <metal_stdlib>
// A double, a kernel, long long, Limits, float* and [](){{}} are harmless in comments.
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
#if 0
double inactive;
#endif
typedef uint index_t;
constant constexpr int WIDTH = 4;
{LANES}
template <typename E> struct tile {{ const device E* from; threadgroup E* to; int bounds[2]; }};

template <typename E, int N> INLINE void stage(thread const tile<E>& t, index_t at) {{
    *(threadgroup lanes<E, N>*)(t.to + at) = *(const device lanes<E, N>*)(t.from + at);
}}
template <typename E, int N> INLINE lanes<E, N> load(const threadgroup E* p) {{
    lanes<E, N> v = *(const threadgroup lanes<E, N>*)p;
    return v;
}}
template <typename E> INLINE void exchange(thread E& a, thread E* b) {{ E c = a; a = *b; *b = c; }}
template <typename E, int N> INLINE void store_reversed(device E* p, lanes<E, N> v) {{
    UNROLL for (int j = 0; j < N / 2; j++) exchange(v.lane[j], &v.lane[N - 1 - j]);
    *(device lanes<E, N>*)p = v;
}}
template <int E> INLINE int scaled(int local) {{ return E * local; }}
"""
TRAITS = """
template <int N> struct Sizes { static constant constexpr int taps = N, half_taps = N / 2; };
template <typename E, bool WIDE> struct Sum { using State = E; };
template <typename E> struct Sum<E, true> {
    struct State { float total; };
    static constant constexpr float zero = 0.0f;
    static_assert(sizeof(E) <= 4, "too wide");
    static void add(thread State& s, float value) { s.total += value; }
};
template <typename E, class S> struct Pool {
    using Reducer = Sum<E, (S::taps > 1)>;
    template <typename Pointer> static E run(Pointer from) {
        typename Reducer::State s = {Reducer::zero};
        Reducer::add(s, *from * min(S::half_taps, S::taps));
        return E(s.total);
    }
};
"""


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_wide_copies_between_address_spaces(dtype):
    body = f"""
    threadgroup uint4 memory[64 * sizeof(T) / 16];
    tile<T> t = {{x, (threadgroup T*)memory, {{0, 64}}}};
    stage<T, WIDTH>(t, scaled<WIDTH>(i));
    {BARRIER}
    constexpr int last = 64 - WIDTH;
    store_reversed(y + i * WIDTH, load<T, WIDTH>(t.to + last - i * WIDTH));
    """
    x = mx.arange(65).astype(dtype)[1:]
    y = launch(body, x, header=DIALECT, grid=(16, 1, 1))
    assert y.dtype == dtype
    assert y.tolist() == x[::-1].tolist()


@pytest.mark.parametrize(
    ("body", "cause", "options"),
    [
        case("auto pointer", "auto p = x + i; y[i] = *p;", size=4),
        case("constant bfloat", "y[i] = T(float(x[i]));", size=4, dtype=mx.bfloat16),
        case(
            "constant struct",
            "lanes<T, 1> v = *(const constant lanes<T, 1>*)(x + i); y[i] = v.lane[0];",
            header=LANES,
            size=4,
        ),
        case("float to half", "y[i] = float(x[i]) * 1.0;", dtype=mx.float16),
        case("bfloat cast to half", "y[i] = T(half(x[i]));", dtype=mx.bfloat16),
        case(
            "bfloat arithmetic",
            "T a = x[i]; a += T(1); y[i] = a > T(0) && a == a ? max(a - T(1), -a) : T(NAN);",
            dtype=mx.bfloat16,
        ),
        case(
            "threadgroup casts are not declarations",
            "threadgroup lanes<T, 1> s[8][8]; tile<T> t = {x, s[0][0].lane}; auto u = &t;"
            "auto p = (threadgroup lanes<T, 1>*)u->to; p[i].lane[0] = x[i]; y[i] = t.to[i];",
            header=DIALECT,
        ),
        case("traits and static members", "y[i] = Pool<T, Sizes<2>>::run(x + i);", header=TRAITS),
        case(
            "packed vectors need no alignment",
            "packed_vec<T, 4> v = *(const device packed_float4*)(x + min(i, 60u));"
            "y[i] = float4(v)[i - min(i, 60u)];",
        ),
        case(
            "device fence", "y[63 - i] = 0; threadgroup_barrier(mem_flags::mem_device); y[i] = i;"
        ),
        case("modulus", "constexpr int k = 2 * 7 % 4 * 32; y[i] = x[(i + k) % k];"),
        case("32 KB", "threadgroup float s[8192]; s[i] = x[i]; y[i] = s[i];"),
        case("1024 threads", f"{BARRIER} y[i] = x[i];", size=1024, threadgroup=(1024, 1, 1)),
        case("no elements", "y[i] = x[i];", size=0),
        case(
            "overloads are not recursion",
            "y[i] = same(x[i]);",
            header="float same(float a, int) { return a; } float same(float a) "
            "{ return same(a, 0); }",
        ),
    ],
)
def test_controls_pass(body, cause, options):
    assert launch(body, **options).tolist() == list(range(options.get("size", 64)))


def test_library_functions():
    expected = {
        "metal::mulhi(0x80000000u, 10u)": 5,
        "metal::clamp(9, 0, 3) + metal::abs(-2) + metal::min(4l, 5l)": 9,
        "metal::max(NAN, 1.0f)": 1,
        "metal::isnan(half(NAN)) + metal::isnan(bfloat(NAN)) + metal::isnan(INFINITY)": 2,
        "metal::precise::pow(-2.0f, 3.0f) + metal::precise::sqrt(4.0f) + metal::sqrt(9.0f)": -3,
        "metal::precise::divide(1.0f, 4.0f) + metal::fast::divide(1.0f, 2.0f)": 0.75,
        "metal::precise::tanh(100.0f) + metal::precise::exp(0.0f) + metal::round(-2.5f)": -1,
        "metal::isnan(fast::tanh(100.0f)) + metal::isnan(fast::pow(-2.0f, 3.0f))": 2,
        "fast::log(1.0000001f) + metal::fast::divide(1e38f, 1e38f)": 0,
        "as_type<float>(0x40000000u) + as_type<bfloat>(ushort(0x3f80))": 3,
        "float(half(2048) + half(1) + half(1))": 2048,
        "float(bfloat(257.0f)) + float(bfloat(259.0f))": 256 + 260,
    }
    body = "".join(f"y[{index}] = {call};\n" for index, call in enumerate(expected))
    assert launch(body, size=len(expected), grid=(1, 1, 1)).tolist() == list(expected.values())


def test_subnormals_are_flushed_unless_the_device_keeps_them():
    x = mx.array([1e-40] * 8)
    assert launch("y[i] = x[i];", x).tolist() == x.tolist(), "a copy is not arithmetic"
    assert launch("y[i] = x[i] > 0;", x).tolist() == [0] * 8
    with emulating(Device(flushes_subnormals=False)):
        assert launch("y[i] = x[i] > 0;", x).tolist() == [1] * 8


def test_shuffles_stay_within_32_lanes():
    body = """
    T total = x[i];
    for (ushort step = 1; step < threads_per_simdgroup; step *= 2)
        total += simd_shuffle_xor(total, step);
    y[i] = total + simd_shuffle_down(x[i], 1) - simd_shuffle(x[i], thread_index_in_simdgroup);
    """
    first, second = sum(range(32)), sum(range(32, 64))
    assert launch(body).tolist() == [*[first + 1] * 31, first, *[second + 1] * 31, second]
    with emulating(Device(has_simd=False)), fault("RunError", "no SIMD-group functions"):
        launch(body)


@pytest.mark.parametrize(
    ("offset", "reach"),
    [("long(i) * 8", 2**33 - 7), ("i * 8", 2**32 - 7), ("int(i) * 8", "signed integer overflow")],
)
def test_a_rehearsal_shows_offsets_that_overflow(offset, reach):
    rehearsal = Rehearsal()
    options = {"x": mx.zeros((2**30, 8)), "make": rehearsal, "grid": (2**30, 1, 1)}
    if isinstance(reach, str):
        with pytest.raises(RuntimeError, match=reach):
            lazy(f"y[{offset}] = 1;", **options)
    else:
        lazy(f"y[{offset}] = 1;", **options)
        assert [item.elements for item in rehearsal.reaches] == [0, reach]


def test_threadgroups_at_the_edge_are_partial():
    body = """
    uint3 p = thread_position_in_grid;
    device T* out = y + ((p.z * 3 + p.y) * 5 + p.x) * 4;
    out[0] = digits(threadgroup_position_in_grid);
    out[1] = digits(thread_position_in_threadgroup);
    out[2] = digits(threads_per_threadgroup);
    out[3] = digits(threadgroups_per_grid);
    """
    header = "inline uint digits(uint3 v) { return v.z * 100 + v.y * 10 + v.x; }"
    x = mx.zeros((2, 3, 5, 4), mx.uint32)
    y = np.array(launch(body, x, header=header, grid=(5, 3, 2), threadgroup=(2, 2, 4)))
    assert y[0, 0, 0].tolist() == [0, 0, 222, 123]
    assert y[1, 1, 3].tolist() == [1, 111, 222, 123]
    assert y[1, 2, 4].tolist() == [12, 100, 211, 123]


VIEWS = {
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[1:, 1::2],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: mx.broadcast_to(x[1], (3, 6)),
}


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("contiguous", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_views_are_read_through_their_strides(view, contiguous, dtype):
    body = """
    long at = 0;
    for (int axis = x_ndim - 1, rest = i; axis >= 0; rest /= x_shape[axis--])
        at += rest % x_shape[axis] * x_strides[axis];
    y[i] = x[at];
    """
    x = VIEWS[view](mx.arange(24).astype(dtype).reshape(4, 6))
    assert launch(body, x, contiguous=contiguous).tolist() == x.tolist()


@pytest.mark.parametrize(
    ("view", "strides"),
    [("transposed", [1, 6]), ("sliced", [6, 2]), ("reversed", [-6, -1]), ("broadcast", [0, 1])],
)
def test_views_are_copied_only_on_request(view, strides):
    x = VIEWS[view](mx.arange(24).reshape(4, 6))
    options = {"output_shapes": [(2,)], "grid": (2, 1, 1)}
    assert launch("y[i] = x_strides[i];", x, contiguous=False, **options).tolist() == strides
    assert launch("y[i] = x_strides[i];", x, **options).tolist() == [x.shape[1], 1]


@pytest.mark.parametrize("skipped", [0, 1, 4, 7, 8])
def test_slices_keep_their_misalignment(skipped):
    x = mx.zeros(16 + skipped, mx.bfloat16) + mx.arange(16 + skipped).astype(mx.bfloat16)
    y = launch("y[i] = T(ulong(x) % 16);", x[skipped:].reshape(4, 4))
    assert y[0, 0].item() == skipped * 2 % 16


def test_scalars_templates_and_several_outputs():
    source = "uint i = thread_position_in_grid.x; y[i] = x[i] * scale; z[i] = FLAG ? N : 0;"
    kernel = metal_kernel("several", ["x", "scale"], ["y", "z"], source)
    for size, number in [(3, 5), (9, 5), (9, 6)]:
        y, z = kernel(
            inputs=[mx.ones(size), 2.0],
            output_shapes=[(size,), (size,)],
            output_dtypes=[mx.float32, mx.int8],
            template=[("FLAG", True), ("N", number)],
            grid=(size, 1, 1),
            threadgroup=(4, 1, 1),
            stream=mx.cpu,
        )
        assert (y.tolist(), z.tolist()) == ([2] * size, [number] * size)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.int32], ids=str)
def test_init_value_fills_what_is_not_written(dtype):
    y = launch("if (i == 1) y[i] = x[i];", size=3, dtype=dtype, init_value=-2)
    assert y.tolist() == [-2, 1, -2]


def test_runs_inside_transformations():
    @mx.custom_function
    def square(x):
        return lazy("y[i] = x[i] * x[i];", x, template=None)

    @square.vjp
    def square_vjp(x, cotangent, _):
        return lazy("y[i] = 2 * x[i];", x, template=None) * cotangent

    x = mx.arange(8.0)
    assert mx.grad(lambda x: square(x + 1).sum())(x).tolist() == (2 * (x + 1)).tolist()
    assert mx.compile(lambda other: other + square(x))(-x).tolist() == (x * x - x).tolist()
    compiled = mx.compile(lambda traced: square(square(traced) + 1))
    for operand in (x, x + 1):
        assert compiled(operand).tolist() == ((operand**2 + 1) ** 2).tolist()
    square.vmap(lambda batch, axis: (square(batch.flatten()).reshape(batch.shape), axis))
    assert mx.vmap(square)(mx.stack([x, x + 1])).tolist() == (mx.stack([x, x + 1]) ** 2).tolist()


def test_export_tracing_sees_a_custom_kernel():
    events = []
    mx.export_function(events.append, lambda x: lazy("y[i] = x[i];", x), mx.arange(64.0))
    (kernel,) = (event for event in events if event.get("name") == "CustomKernel")
    assert "y[i] = x[i];" in kernel["arguments"][1]


def test_waits_for_inputs_from_any_stream():
    first, second = mx.new_stream(mx.cpu), mx.new_stream(mx.cpu)
    x = mx.matmul(mx.ones((64, 4096)), mx.ones(4096), stream=first)
    y = lazy("y[i] = x[i];", lazy("y[i] = x[i];", x, stream=second), stream=first)
    mx.async_eval(y)
    assert y.tolist() == [4096] * 64


@pytest.mark.parametrize(
    "read", [mx.eval, mx.async_eval, mx.array.tolist], ids=lambda f: f.__name__
)
def test_a_fault_waits_for_evaluation(read):
    y = mx.compile(lambda x: lazy("y[i] = x[i + 1];", x))(mx.arange(64.0))
    with fault("RunError", "out of bounds"):
        read(y)


def test_builds_are_reused(monkeypatch):
    launch("y[i] = x[i];")
    monkeypatch.setattr(build, "run_clang", lambda *_, **__: pytest.fail("compiled again"))
    assert launch("y[i] = x[i];", size=9).tolist() == list(range(9))


def test_missing_compiler_is_explained(monkeypatch):
    assert toolchain.missing_tools() is None
    monkeypatch.setattr(toolchain, "find_clang", lambda: None)
    assert "needs clang++" in toolchain.missing_tools.__wrapped__()


# Planted faults


@pytest.mark.parametrize(
    ("body", "cause", "options"),
    [
        case("pointer", "const T* p = x;", "pointer to `T` has no address space"),
        case("pointer to local", "float a[2]; float* p = a;", "pointer to `float` has no"),
        case("cast", "y[i] = ((const lanes<T, 2>*)x)->lane[0];", "`lanes` has no", header=LANES),
        case("typedef", "real const* p;", "`real` has no", header="typedef float real;"),
        case("macro", "POINTER(int) p;", "`int` has no", header="#define POINTER(E) E*"),
        case("member", "", "`E` has no", header="template <class E> struct s { E* p; };"),
        case("reference", "", "reference to `float` has no", header="void f(float& a) {}"),
        case("double", "double a = x[i];", "no `double`"),
        case("long long", "long long a = i;", "no `long long`"),
        case("long long literal", "y[i] = 1ull;", "no `long long`"),
        case("lambda", "auto f = [](float v) { return v; };", "no lambdas"),
        case("goto", "goto end; end:;", "no `goto`"),
        case("noexcept", "", "no `noexcept`", header="void f() noexcept {}"),
        case("base", "", "no derived", header="struct a {}; template <int N> struct b : a {};"),
        case("method", "", "must be static", header="struct s { int k; int f() { return k; } };"),
        case("coherent", "bool coherent = true;", "`coherent` is a reserved word"),
        case("kernel", "int kernel = 3;", "`kernel` is a reserved word"),
        case("half", "int half = 3;", "`half` is a reserved word"),
        case("thread", "uint thread = i;", "`thread` is a reserved word"),
        case("prelude", "", "`Limits` is taken by MLX", header="struct Limits {};"),
        case("prelude's constant", "int SOFTMAX_N_READS = 0;", "taken by MLX"),
        case("prelude's function", "", "`ceildiv` is taken", header="void ceildiv() {}"),
        case("main", "", "`main` is a reserved word", header="void main() {}"),
        case("fast by default", "y[i] = metal::tanh(x[i]);", "`tanh` needs `precise::`"),
        case("non-ASCII", "// 2\u00d72", "non-ASCII"),
        case("global", "", "must be `constant`", header="constexpr int K = 3;"),
        case("namespaced", "", "must be `constant`", header="namespace n { int k[2] = {1, 2}; }"),
        case("static member", "", "member must be", header="struct s { static const int k = 1; };"),
        case("static local", "static int a = 1;", "no static local"),
        case("threadgroup", "", "in the kernel body", header="void f() { threadgroup int s[4]; }"),
        case("recursion", "f(i);", "recursion", header="inline int f(int n) { return f(n); }"),
    ],
)
def test_lint_faults(body, cause, options):
    with fault("LintError", cause):
        launch(body, **options)


@pytest.mark.parametrize(
    ("body", "cause", "options"),
    [
        case("constant as device", "const device T* p = x;", "cannot initialize", size=4),
        case("constant cast to device", "(const device T*)x;", "mismatching address", size=4),
        case("device as thread", "thread T* p = y;", "cannot initialize"),
        case("local as device", "T a; device T* p = &a;", "cannot initialize"),
        case("threadgroup as device", "threadgroup T s[4]; device T* p = s;", "cannot initialize"),
        case("device as threadgroup", "(threadgroup T*)y;", "mismatching address"),
        case("reference", "f(y[i]);", "address space", header="void f(thread float& a) {}"),
        case("write to input", "x[i] = 0;", "read-only"),
        case("float to bfloat", "y[i] = float(x[i]);", "no viable overloaded", dtype=mx.bfloat16),
        case("bfloat from literal", "T a = 0.0f;", "no viable conversion", dtype=mx.bfloat16),
        case("bfloat += float", "T a = x[i]; a += 0.5f;", "no viable", dtype=mx.bfloat16),
        case("bfloat to half", "half a = x[i];", "deleted function", dtype=mx.bfloat16),
        case("max of int and uint", "max(0, i);", "ambiguous"),
        case("max of half and float", "max(x[i], 0.0f);", "ambiguous", dtype=mx.float16),
        case("as_type size", "as_type<ushort>(x[i]);", "size"),
        case("if constexpr", "if constexpr (true) {}", r"constexpr if .* C\+\+17"),
        case("variable-length array", "float a[i + 1];", "not a constant expression"),
        case("std", "std::max(1, 2);", "undeclared identifier 'std'"),
        case("erf", "erf(x[i]);", "undeclared identifier 'erf'"),
        case("shuffle of long", "simd_shuffle_xor(long(i), 1);", "ambiguous"),
        case("vector of 8", "vec<T, 8> v;", "2, 3 or 4 components"),
        case("library name", "filter f;", "ambiguous", header="struct filter {};"),
        case("quad", "y[i] = thread_index_in_quadgroup;", "does not model"),
    ],
)
def test_compile_faults(body, cause, options):
    with fault("CompileError", cause):
        launch(body, **options)


@pytest.mark.parametrize(
    ("body", "cause", "options"),
    [
        case("read past the end", "y[i] = x[i + 1];", "read of 4 bytes .* byte 256 of `x`"),
        case("read before the start", "y[i] = x[int(i) - 1];", "at byte -4 of `x`"),
        case("write past the end", "y[i + 1] = x[i];", "write of 4 bytes .* `y`"),
        case(
            "empty input",
            "y[0] = x[0];",
            "which has 0",
            size=0,
            grid=(1, 1, 1),
            output_shapes=[(1,)],
        ),
        case("local array", "T a[4]; a[i] = 0;", "index 4 out of bounds"),
        case("local pointer", "T a[4]; thread T* p = a; p[i] = 0;", "stack-buffer-overflow"),
        case(
            "read beside an atomic",
            f"threadgroup uint s[1]; if (i == 0) s[0] = 0; {BARRIER} {COUNT}; y[i] = s[0];",
            "a race",
        ),
        case(
            "order of atomics",
            f"threadgroup uint s[1]; if (i == 0) s[0] = 0; {BARRIER} y[i] = {COUNT};",
            "changed with the thread order",
        ),
        case(
            "local copy",
            "struct S { char c[3]; }; S a[4], b = {}; thread S* p = a; p[i] = b;",
            "stack-buffer-overflow",
        ),
        case(
            "threadgroup overrun",
            "threadgroup uint4 s[2]; ((threadgroup T*)s)[i] = 0;",
            "which has 32",
        ),
        case("overflow", "y[i] = int(i) * 100000000;", "signed integer overflow"),
        case("division by zero", "y[i] = 1 / i;", "division by zero"),
        case("float to int", "y[i] = int(x[i] - INFINITY);", "outside the range"),
        case(
            "misaligned vector",
            "float4 v = *(const device float4*)x; y[i] = v.x;",
            "misaligned address",
            x=mx.arange(65.0)[1:],
        ),
        case("unwritten", "if (i != 5) y[i] = x[i];", r"y\[5\] never written \(1 of 64"),
        case("write race", "y[0] = x[i];", "a race", output_shapes=[(1,)]),
        case(
            "race of groups", "y[0] = x[i];", "a race", output_shapes=[(1,)], threadgroup=(1, 1, 1)
        ),
        case("no barrier", "threadgroup T s[64]; s[i] = x[i]; y[i] = s[63 - i];", "a race"),
        case(
            "barrier without a fence",
            "threadgroup T s[64]; s[i] = x[i]; threadgroup_barrier(mem_flags::mem_none);"
            "y[i] = s[63 - i];",
            "a race: thread 0 reads byte 252",
        ),
        case(
            "race that leaves the result right",
            f"threadgroup T s[64]; s[i] = 0; {BARRIER} y[i] = s[63 - i]; s[i] = 0;",
            "a race",
        ),
        case("wrong fence", f"y[63 - i] = 0; {BARRIER} y[i] = x[i];", "lacks mem_device"),
        case("far out of bounds", "y[i] = x[i + 4000000000u];", "at byte 16000000000 of `x`"),
        case("struct copy", "*(device lanes<T, 9>*)(y + i) = {};", "out of bounds", header=LANES),
        case("last member", "lanes<T, 1> v[64]; v[0].lane[i] = 0;", "index 1 out", header=LANES),
        case("negative modulus", "y[i] = (int(i) - 1) % 3;", "negative operand"),
        case("inactive lane", "y[i] = simd_shuffle_xor(x[i], 16);", "uninitialized", size=40),
        case(
            "divergent shuffles",
            "y[i] = i ? simd_shuffle(x[i], 0) : simd_shuffle(x[i], 1);",
            "diverge at a shuffle",
        ),
        case(
            "two calls of one barrier",
            "if (i) wait(); else wait();",
            "barrier not reached",
            header=f"void wait() {{ {BARRIER} }}",
        ),
        case("unset threadgroup memory", "threadgroup T s[64]; y[i] = s[i];", "uninitialized"),
        case("early return", f"if (i > 59) return; {BARRIER}", "barrier not reached"),
        case("two barriers", f"if (i) {BARRIER}\nelse {BARRIER}", "barrier not reached"),
        case("over 32 KB", "threadgroup T s[8192]; threadgroup T t;", "32772 bytes .* 32 KB"),
        case("over 1024 threads", "", "at most 1024", threadgroup=(33, 32, 1)),
        case("grid over int32", "", "fit int32", grid=(2**31, 1, 1)),
    ],
)
def test_run_faults(body, cause, options):
    with fault("RunError", cause):
        launch(body, **options)
    assert launch("y[i] = x[i];").tolist() == list(range(64)), "the runner must recover"


def test_a_device_that_reports_nothing_gives_wrong_values():
    with emulating(Device(reports_faults=False)):
        assert launch("y[i] = x[i + 1];").tolist() == [*range(1, 64), 0]
        racy = launch("threadgroup T s[64]; s[i] = x[i]; y[i] = s[63 - i];")
        assert mx.isnan(racy).tolist() == [True] * 32 + [False] * 32


def test_a_kernel_takes_31_buffers():
    def add_up(count):
        names = [f"x{index}" for index in range(count)]
        kernel = metal_kernel("many", names, ["y"], f"y[0] = {' + '.join(names)};")
        one = (1, 1, 1)
        options = {"output_shapes": [()], "output_dtypes": [mx.float32]}
        return kernel(inputs=[1.0] * count, grid=one, threadgroup=one, **options)[0].item()

    assert add_up(30) == 30
    with fault("RunError", "at most 31 buffers, not 32"):
        add_up(31)


def test_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr(runner, "CPU_SECONDS", 1)
    with fault("RunError", "endless loop"):
        launch("while (x[0] == 0) {}")


@pytest.mark.parametrize(
    ("error", "line"),
    [
        ("LintError", "double a = 0; return a;"),
        ("CompileError", "return undeclared;"),
        ("RunError", "return p[64];"),
        ("RunError", "return 1 / int(p[0]);"),
    ],
)
def test_errors_quote_the_offending_line(error, line):
    header = f"""
    #define UNROLL _Pragma("clang loop unroll_count(2)")
    inline float f(const device float* p) {{
        UNROLL for (int j = 0; j < 2; j++) {{}}
        {line}
    }}"""
    with fault(error, re.escape(f"| {line}")):
        launch("y[i] = f(x);", header=header)

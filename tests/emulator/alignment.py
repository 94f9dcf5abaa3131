"""CUDA's rule, that a wide access is aligned to its width, in the same build as Metal's.

The runner says which rule holds. Under CUDA's, the dialect's three functions of alignment mean what
they do in cuda_fallback/, so a kernel takes the path that it takes there.
"""

import re

_MISALIGNMENT = re.compile(r"\bint pool_misalignment\([^()]*\) \{")
_BY_CUDAS_RULE = (
    " if (int past = emulator::misalignment<pool_vec<E, N>>(data)) return past / sizeof(E);"
)
_SET_WARY = "void pool_set_wary(bool wary) {"
_NEVER_WARY = "constexpr bool pool_is_wary() { return false; }"
# Buffers arrive as pointers to elements, so every wide access goes through a cast.
_CAST = re.compile(r"\((?:const )?(?:device|threadgroup) ([^()*;]+)\*\)(?!buffers\[)")


def with_cudas_rule(cpp: str) -> str:
    """Line numbers are kept."""
    cpp = _MISALIGNMENT.sub(rf"\g<0>{_BY_CUDAS_RULE}", cpp)
    # A kernel with a wary copy of its own goes there under either rule.
    if "namespace pool_wary" not in cpp:
        cpp = cpp.replace(_SET_WARY, f"{_SET_WARY} emulator_set_wary(wary);")
        cpp = cpp.replace(_NEVER_WARY, "bool pool_is_wary() { return emulator_is_wary(); }")
    return _CAST.sub(r"\g<0>(emulator::Aligned<\1>)", cpp)

"""CUDA's rule, that a wide access is aligned to its width, in the same build as Metal's.

The runner says which rule holds. Under CUDA's, the dialect's three functions of alignment mean what
they do in cuda_fallback/, so a kernel takes the path that it takes there.
"""

import re

_MEANINGS = {
    "pool_misalignment": "return emulator::misalignment<pool_vec<E, N>>(data) / sizeof(E);",
    "pool_set_wary": "emulator_set_wary(wary);",
    "pool_is_wary": "return emulator_is_wary();",
}
_DEFINITION = re.compile(
    rf"\b(?:int|void|bool) ({'|'.join(_MEANINGS)})\([^()]*\) \{{(?P<body>.*)\}}"
)
# Buffers arrive as pointers to elements, so every wide access goes through a cast.
_CAST = re.compile(r"\((?:const )?(?:device|threadgroup) ([^()*;]+)\*\)(?!buffers\[)")


def with_cudas_rule(cpp: str) -> str:
    """Line numbers are kept."""
    cpp = _DEFINITION.sub(_with_meaning, cpp)
    return _CAST.sub(r"\g<0>(emulator::Aligned<\1>)", cpp)


def _with_meaning(definition: re.Match[str]) -> str:
    signature = definition[0][: definition.start("body") - definition.start()]
    return f"{signature} {_MEANINGS[definition[1]]} }}"

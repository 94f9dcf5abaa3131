"""Metal's rules that a C++ compiler does not enforce.

Types and address spaces are left to clang (see build.py). The rules here read
preprocessed tokens, so comments and inactive `#if` branches are ignored and macros are expanded.
"""

import functools
import graphlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import mlx.core as mx

from ..errors import SOURCE_NAME, LintError
from ..toolchain import run_tool
from .tokens import Token, declarations, declarator, skip_brackets, tokenize

Finding = tuple[int, str]

ADDRESS_SPACES = {"device", "constant", "threadgroup", "thread"}
QUALIFIERS = {"const", "volatile", "constexpr", "static", "inline", "typename", "struct"}
BUILTIN_TYPE = re.compile(
    r"void|auto|bool|signed|unsigned|size_t|ptrdiff_t|vec|b?float16_t|u?int(8|16|32|64)_t"
    r"|packed_vec|(packed_)?(u?(char|short|int|long)|half|b?float)[234]?"
)
UNSUPPORTED = re.compile(
    r"double|goto|new|throw|try|noexcept|virtual|typeid|dynamic_cast|register|thread_local"
)
RESERVED = re.compile(
    r"kernel|vertex|fragment|coherent|threadgroup_imageblock|ray_data|object_data|main"
    r"|packed_bool[234]|compute|assert"
)
# Unqualified, each is its fast variant, which loses digits or overflows early (table 8.2).
INEXACT_WHEN_FAST = re.compile(
    r"a(cos|sin|tan)h|atan2|(cos|sin|tan)(h|pi)?|sincos|exp(2|10)?|log(2|10)?|powr?|fmod"
)
# MLX puts this header, and those that it includes, ahead of every custom kernel.
MLX_INCLUDE = Path(mx.__file__).parent / "include"
MLX_PRELUDE = "mlx/backend/metal/kernels/utils.h"
# The prelude's names that the shim models, or that only overload Metal's own.
_FROM_PRELUDE = re.compile(r"metal|fast|precise|b?float16_t|simd_\w+|operator|select")


@functools.cache
def prelude_names(header: str = MLX_PRELUDE) -> frozenset[str]:
    """What the installed MLX declares at program scope, so that a new name shows up here first."""
    text = re.sub(r"(?s)/\*.*?\*/", "", (MLX_INCLUDE / header).read_text("utf-8"))
    declared = re.findall(
        r"^(?:#define|struct|namespace|using) (\w+)|^(?!\s|//|#|template)[^(=\n]* (\w+)(?:\(| =)",
        text,
        re.MULTILINE,
    )
    names = {"".join(name) for name in declared} - {"namespace"}
    included = re.findall(r'#include "(.*)"', text)
    own = (name for name in names if not _FROM_PRELUDE.fullmatch(name))
    return frozenset(own).union(*map(prelude_names, included))


def check_ascii(source: str) -> None:
    lines = enumerate(source.split("\n"), start=1)
    _report((number, "non-ASCII character") for number, line in lines if not line.isascii())


def check_tokens(preprocessed: str) -> None:
    tokens = tokenize(preprocessed)
    findings: list[Finding] = []
    program_types: frozenset[str] = frozenset()
    for declaration in declarations(tokens):
        first = declaration[0].line
        relative = tuple((word, line - first) for word, line in declaration)
        found, program_types = _check_declaration(relative, program_types)
        findings += [(first + line, message) for line, message in found]
    _report(findings)


@functools.lru_cache(maxsize=8192)
def _check_declaration(
    words: tuple[tuple[str, int], ...], known_types: frozenset[str]
) -> tuple[list[Finding], frozenset[str]]:
    """The findings, and the types now known. Kernels share most declarations, hence the cache."""
    declaration, program_types = [Token(*word) for word in words], set(known_types)
    findings = [
        *_forbidden_words(declaration),
        *_unqualified_mathematics(declaration),
        *_misplaced_variables(declaration),
        *_unsupported_classes(declaration),
        *_unqualified_pointers(declaration, program_types),
    ]
    return findings, frozenset(program_types)


def check_recursion(object_file: Path) -> None:
    """Look for a cycle of calls. Unlike the source, an object file tells overloads apart."""
    callees: dict[str, set[str]] = {}
    for section in run_tool("readelf", "-rW", object_file).split("Relocation section '")[1:]:
        if caller := re.match(r"\.rela\.text\.(\w+)", section):
            calls = re.findall(r"(?:PLT32|CALL26) +\w+ +(?:\.text\.)?(\w+)", section)
            callees[caller[1]] = set(calls)
    try:
        graphlib.TopologicalSorter(callees).prepare()
    except graphlib.CycleError as error:
        raise LintError(f"recursion: {' <- '.join(error.args[1])}") from None


def _report(findings: Iterable[Finding]) -> None:
    lines = [f"{SOURCE_NAME}:{line}: {message}" for line, message in sorted(set(findings))]
    if lines:
        raise LintError("\n".join(lines))


def _forbidden_words(tokens: list[Token]) -> Iterator[Finding]:
    words = ["", *(token.text for token in tokens), ""]
    for before, (word, line), after in zip(words, tokens, words[2:], strict=False):
        if objection := _objection(before, word, after):
            yield line, objection


def _unqualified_mathematics(tokens: list[Token]) -> Iterator[Finding]:
    for index, (word, line) in enumerate(tokens[:-1]):
        is_call = tokens[index + 1].text == "(" and INEXACT_WHEN_FAST.fullmatch(word)
        if is_call and tokens[index - 2].text not in ("precise", "fast"):
            yield line, f"`{word}` needs `precise::` or `fast::`"


@functools.cache
def _objection(before: str, word: str, after: str) -> str | None:
    if UNSUPPORTED.fullmatch(word):
        return f"Metal has no `{word}`"
    if word == after == "long" or re.fullmatch(r"\d\w*(ll|LL)[uU]?", word):
        return "Metal has no `long long`"
    if word == "[" and after != "[" and _starts_expression(before):
        return "Metal 3.1 has no lambdas"
    if _is_reserved_name(before, word, after):
        return f"`{word}` is a reserved word in Metal"
    if word in prelude_names():
        return f"`{word}` is taken by MLX's prelude"
    return None


def _starts_expression(before: str) -> bool:
    """Tell whether a `[` after this word opens a lambda rather than a subscript."""
    return before in ("return", "=", "(", ",", "{", ";", "?", ":")


def _is_reserved_name(before: str, word: str, after: str) -> bool:
    if word in ADDRESS_SPACES:
        return after in ("=", ";", ",", ")", "[", ".") and before != ")"
    if word == "half":
        return after == "=" or bool(BUILTIN_TYPE.fullmatch(before))
    is_attribute = (before, after) == ("[", "]")
    return bool(RESERVED.fullmatch(word)) and not is_attribute


def _misplaced_variables(declaration: list[Token]) -> Iterator[Finding]:
    """Check the variables of one program-scope declaration against their storage."""
    words = [token.text for token in declaration]
    head = declarator(words)
    is_function = head[-1] == "("
    is_type = not {"struct", "class", "union", "enum", "typedef", "using"}.isdisjoint(head)
    is_instantiation = words[0] == "template" and words[1] != "<"
    is_variable = len(head) > 1 and not (is_function or is_type or is_instantiation)
    if is_variable and "constant" not in head:
        yield declaration[0].line, "a program-scope variable must be `constant`"

    for index, (word, line) in enumerate(declaration):
        if word == "static" and "{" in words[:index]:
            member = declarator(words[index:])
            if is_function:
                yield line, "Metal has no static local variables"
            elif member[-1] != "(" and "constant" not in [words[index - 1], *member]:
                yield line, "a static member must be `constant`"
        elif word == "threadgroup" and "kernel" not in words:
            starts_statement = words[index - 1] in ("{", "}", ";")
            if starts_statement and {"*", "&", "("}.isdisjoint(declarator(words[index:])):
                yield line, "threadgroup memory must be declared in the kernel body"


def _unsupported_classes(declaration: list[Token]) -> Iterator[Finding]:
    """Find base classes, and member functions that have a `this`."""
    words = [token.text for token in declaration]
    for index, (word, line) in enumerate(declaration):
        if word not in ("struct", "class") or words[index - 1] in ("enum", "<", ","):
            continue
        head = declarator(words[index:])
        if ":" in head:
            yield line, "Metal has no derived classes"
        elif head[-1] == "{":
            body = words.index("{", index)
            for member in declarations(declaration[body + 1 : skip_brackets(words, body) - 1]):
                head = declarator([token.text for token in member])
                if head[-1] == "(" and {"static", "static_assert"}.isdisjoint(head):
                    yield member[0].line, "Metal 4.1 moves `this`, so a method must be static"


def _unqualified_pointers(declaration: list[Token], program_types: set[str]) -> Iterator[Finding]:
    """Find a type followed by `*` or `&` with no address space; record new `program_types`."""
    words = [token.text for token in declaration]
    types = program_types | _declared_types(words)
    head = declarator(words)
    if head[-1] != "(":
        # Template parameters end with their declaration: `T` may be a value in the next one.
        program_types |= _declared_types(head)

    for start, (word, line) in enumerate(declaration):
        is_type = word in types or BUILTIN_TYPE.fullmatch(word)
        if not is_type or words[start - 1] in (".", "->"):
            continue
        end = start + 1
        if words[end : end + 1] == ["<"]:
            end = skip_brackets(words, end)
        while end < len(words) and words[end] in QUALIFIERS | ADDRESS_SPACES:
            end += 1
        if end >= len(words) or words[end] not in ("*", "&", "&&"):
            continue
        while start and _continues_type(words[start - 1], words[start]):
            start -= 1
        if ADDRESS_SPACES.isdisjoint(words[start:end]):
            kind = "pointer" if words[end] == "*" else "reference"
            yield line, f"{kind} to `{word}` has no address space"


def _continues_type(before: str, word: str) -> bool:
    is_specifier = before in QUALIFIERS | ADDRESS_SPACES or BUILTIN_TYPE.fullmatch(before)
    return bool(is_specifier) or "::" in (before, word)


def _declared_types(words: list[str]) -> set[str]:
    names = set()
    for index, word in enumerate(words[:-1]):
        if word in ("typename", "class", "struct", "union", "enum", "using"):
            names.add(words[index + 1])
        elif word == "typedef":
            names.add(declarator(words[index:])[-2])
    return {name for name in names if name.isidentifier()}

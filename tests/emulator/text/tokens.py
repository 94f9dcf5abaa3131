"""Split preprocessed Metal source into tokens that remember their original line."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

_TOKEN = re.compile(
    r"""
      "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*'
    | \.?\d(?:[eEpP][+-]|[\w.'])*
    | \w+
    | :: | -> | && | << | [<=!]= | \S
    """,
    re.VERBOSE,
)
_words = functools.lru_cache(maxsize=16384)(_TOKEN.findall)
_LINE_MARKER = re.compile(r'# (\d+) "')


class Token(NamedTuple):
    text: str
    line: int


def tokenize(preprocessed: str) -> list[Token]:
    """Return the tokens outside directives. `>` always stands alone, as it may end a template."""
    tokens = []
    line = 1
    for text in preprocessed.split("\n"):
        if marker := _LINE_MARKER.match(text):
            line = int(marker[1])
            continue
        if not text.lstrip().startswith("#"):
            tokens += [Token(word, line) for word in _words(text)]
        line += 1
    return tokens


def skip_brackets(words: list[str], start: int) -> int:
    """Return the index just past the bracket that closes the one at `start`."""
    opening = words[start]
    closing = {"(": ")", "[": "]", "{": "}", "<": ">"}[opening]
    index = start + 1
    while index < len(words) and words[index] != closing:
        # Parentheses are skipped whole because a `>` inside them is a comparison.
        index = skip_brackets(words, index) if words[index] in (opening, "(") else index + 1
    return index + 1


def declarations(tokens: list[Token]) -> Iterator[list[Token]]:
    """Yield each program-scope declaration, looking inside namespaces."""
    words = [token.text for token in tokens]
    start = index = 0
    while index < len(words):
        word = words[index]
        opens_namespace = word == "{" and "namespace" in words[start:index]
        if opens_namespace or word == "}":
            start = index = index + 1
            continue
        index = skip_brackets(words, index) if word == "{" else index + 1
        if word == ";" or (word == "{" and _ends_function(words[start:index])):
            yield tokens[start:index]
            start = index


def declarator(words: list[str]) -> list[str]:
    """Return a declaration's words up to its initializer, parameters or body, inclusive.

    Template arguments, array bounds and attributes are left out, so the result ends with `(` for
    a function and with `=`, `{` or `;` for anything else.
    """
    head: list[str] = []
    index = 0
    while index < len(words) and not (head and head[-1] in ("(", "=", "{", ";")):
        word = words[index]
        if word == "operator":
            return [*head, word, "("]
        if word in ("__attribute__", "alignas", "decltype"):
            index = skip_brackets(words, index + 1)
        elif word in ("<", "["):
            index = skip_brackets(words, index)
        else:
            head.append(word)
            index += 1
    return head


def _ends_function(words: list[str]) -> bool:
    return declarator(words)[-1] == "("

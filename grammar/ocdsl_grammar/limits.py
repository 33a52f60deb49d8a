"""The limits on a file's size and nesting, and a quick search for text that breaks them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from operator import indexOf

from ocdsl_grammar.diagnostics import Diagnostic, Span
from ocdsl_grammar.scanner import plain

MAX_BYTES = 10_000_000
MAX_NESTING = 200
MAX_TREE_DEPTH = 4 * MAX_NESTING  # one level, such as `sin(a + b*…)`, holds several nodes
MAX_DIAGNOSTICS = 50

# The parser checks nesting exactly. Up to this length it also gets there soon enough.
_QUICK_TO_PARSE = 50_000


def too_deep(span: Span) -> Diagnostic:
    message = f"this is nested more than {MAX_NESTING} levels deep"
    return Diagnostic(span, message, "name its inner parts with 'let'")


def too_large(text: str) -> Diagnostic | None:
    """The refusal of oversize text, at the character that passes the limit."""
    data = text[: MAX_BYTES + 1].encode(errors="replace")
    if len(data) <= MAX_BYTES:
        return None
    allowed = data[:MAX_BYTES].decode(errors="ignore")
    line, column = allowed.count("\n") + 1, len(allowed) - allowed.rfind("\n")
    return Diagnostic(
        Span(line, column, line, column + 1),
        f"the file is larger than {MAX_BYTES // 10**6} MB",
        'keep data in a file of its own: load("data.csv")',
    )


def plainly_too_deep(text: str) -> Diagnostic | None:
    """Finds excess nesting in a long text without parsing all that comes before it."""
    if len(text) <= _QUICK_TO_PARSE:
        return None
    code = re.sub(r"""#[^\n]*|"[^"\n]*"|'(?<![\w\])]')[^'\n]*'""", "", plain(text)).replace("**", "^")
    offset = next(_excess_nesting(code), None)
    if offset is None:
        return None
    line = code.count("\n", 0, offset) + 1
    return too_deep(Span(line, 1, line, len(text.split("\n", line)[line - 1]) + 1))


def _excess_nesting(code: str) -> Iterator[int]:
    """Offsets at which brackets, or the links of a chain, are certainly too many."""
    steps = bytes(1 if byte in b"([{" else 255 if byte in b")]}" else 0 for byte in range(256))
    depths = accumulate(memoryview(code.encode("ascii", "replace").translate(steps)).cast("b"))
    with suppress(ValueError):
        yield indexOf(depths, MAX_NESTING + 1)

    inside = r"[^][(){}]*+"
    for _ in range(3):
        group = rf"[([{{]{inside}[])}}]"
        inside = rf"(?:[^][(){{}}]++|{group})*+"
    links = (
        r"-[\s+]*+(?=[-+])",
        r"not\b(?<!\wnot)\s*+",
        rf"\^[\s+-]*+(?:[\w.]++|{group})++\s*+",
        rf"\[{inside}\]\s*+",
        rf"else\b(?<!\welse)\s*+(?:(?!else\b)\w++|[^][(){{}}\w,\n]++|{group}|\s++(?=if\b|else\b))*+",
    )
    for link in links:
        # A chain is consumed whole, which keeps the search linear; short ones are not worth a match.
        for chain in re.finditer(rf"{link}(?:{link}){{3,{MAX_NESTING - 1}}}+({link})?", code):
            if chain[1]:
                yield chain.start(1)

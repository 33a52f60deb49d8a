"""The closing section: what the names in the formulas stand for, and what the params' values decided."""

from collections.abc import Iterable, Iterator, Sequence

import sympy as sp

from ocdsl.derive.symbolic.page import Formula, Page, Section, joined, written
from ocdsl.lowering.held import Sym
from ocdsl.lowering.sympy import Datum
from ocdsl.model.graph import get, indices

_MOST_LISTED = 24  # entries of an array that is shown in full


def write_glossary(page: Page, sections: Sequence[Section]) -> None:
    lower = page.scope.lower
    page.section("Names")
    used: set[Sym] = set()
    pending = set(_names(sections))
    while pending:  # a definition may bring in further names
        used |= pending
        start = len(page.sections[-1].blocks)
        for name, datum in list(lower.data.items()):
            if name in pending:
                _write_datum(page, name, datum)
        values = [lower.definitions[name].value for name in pending if name in lower.definitions]
        more = _names([Section("", page.sections[-1].blocks[start:])])
        pending = {*more, *_within(values)} - used
    data, page.sections[-1].blocks = page.sections[-1].blocks, []
    for name, known in lower.definitions.items():
        if name in used:
            page.equate(
                name[tuple(k for k, _, _ in known.ranges)] if known.ranges else name,
                known.value,
                known.ranges,
            )
    page.sections[-1].blocks += data
    for kind, matrices in (("diagonal", lower.diagonal), ("symmetric", lower.symmetric)):
        if names := sorted((m for m in matrices & used if m.name in page.scope.names.params), key=str):
            verb = (
                "are taken to be {}, as their values are."
                if names[1:]
                else "is taken to be {}, as its value is."
            )
            page.say(*joined(names), " " + verb.format(kind))


def _write_datum(page: Page, name: Sym, datum: Datum) -> None:
    scope, source = page.scope, datum.source
    if source.op == "interp":
        *axes, values = datum.parts
        by = [f"argument {axis + 1}" for axis, order in enumerate(source.data) for _ in range(order)]
        what = f"the derivative, by {' and '.join(by)}, of the" if by else "the"
        page.say(
            sp.Symbol(name.__name__), f" is {what} interpolation of ", values, " over ", *joined(axes), "."
        )
    elif datum.parts:
        page.say(name, f" is the {'inverse' if source.shape else 'determinant'} of ", datum.parts[0], ".")
    elif source.op != "tabulate" and source.size <= _MOST_LISTED:
        page.equate(name, written(scope, source))
    elif source.op == "table":
        page.say(name, f" is a table of {' × '.join(map(str, source.shape))} numbers from the file.")
    else:
        over = indices(source.shape)
        for (value, *at), ranges in scope.rows(over, get(source, *over), *over):
            page.equate(name[tuple(at)], value, ranges)


def _names(sections: Sequence[Section]) -> Iterator[Sym]:
    for block in (block for section in sections for block in section.blocks):
        yield from _within((*block.statements, *block.remark) if isinstance(block, Formula) else block)


def _within(exprs: Iterable[str | Sym]) -> Iterator[Sym]:
    for expr in exprs:
        if not isinstance(expr, str):
            for part in expr.atoms(sp.Symbol, sp.Indexed, sp.IndexedBase, sp.Function):
                yield type(part) if isinstance(part, sp.Function) else part

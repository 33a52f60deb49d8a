import dataclasses
import random
import re
from pathlib import Path

import pytest

from ocdsl_grammar import Span, parse, parse_expression, unparse
from ocdsl_grammar import tree as t

HERE = {"span": Span(1, 1, 1, 1)}
EXAMPLES = Path(__file__).with_name("examples.oc").read_text(encoding="utf-8")
NAMES = ["x", "θ", "dW", "state", "during", "at", "next", "until", "periodic", "when", "e1"]


class Trees:
    """Random trees, of any shape that the parser can give."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def name(self):
        return t.Name(self.pick(NAMES), **HERE)

    def some(self, make, least=1):
        return tuple(make() for _ in range(self.random.randint(least, 3)))

    def maybe(self, make):
        return self.pick([make, lambda: None])()

    def loops(self, sub):
        return self.some(lambda: t.Loop(self.name(), sub(), **HERE))

    def expression(self, depth=2):
        if depth == 0 or self.random.random() < 0.2:
            number = t.Number(self.pick(["0", "1.", ".5", "2e-3"]), **HERE)
            return self.pick([self.name(), number, t.Text(self.pick(["a#b", "it's", '"']), **HERE)])

        def sub():
            return self.expression(depth - 1)

        def joined(kind, symbols):
            operands = self.some(sub, 2)
            return kind, operands, tuple(self.pick(symbols) for _ in operands[1:])

        def comprehension(bracketed):
            return t.Comprehension, sub(), self.loops(sub), self.maybe(sub), bracketed

        makers = [
            lambda: (t.Unary, self.pick(["-", "not"]), sub()),
            lambda: joined(t.Chain, self.pick([["or"], ["and"], "+-", "*/@"])),
            lambda: joined(t.Comparison, ["==", "!=", "<", "<=", ">", ">=", "in"]),
            lambda: (self.pick([t.Power, t.Range]), sub(), sub()),
            lambda: (t.Conditional, sub(), sub(), sub()),
            lambda: (self.pick([t.Array, t.Set]), self.some(sub, 0)),
            lambda: (t.Subscript, sub(), self.some(sub)),
            lambda: (t.Call, self.name(), self.some(sub, 0)),
            lambda: (t.Call, self.name(), (node(*comprehension(False)),)),
            lambda: comprehension(True),
        ]
        return node(*self.pick(makers)())

    def clause(self):
        loops = self.maybe(lambda: self.loops(self.expression)) or ()
        return t.Clause(loops, self.maybe(self.expression) if loops else None, self.some(self.name, 0))

    def statement(self):
        name, value, indices = self.name(), self.expression, self.some(self.expression, 0)
        start = self.pick([(None, None), (value(), None), (None, value())])
        kind = self.pick(["let", "guess", "domain", "ode", "sde", "step"])
        choices = [
            (t.Param, name, value()),
            (t.Function, name, self.some(self.name, 0), value()),
            (t.Enum, name, self.some(self.name)),
            (t.Time, name, value()),
            (t.Declaration, "state", name, indices, self.maybe(value), self.pick([None, "periodic"]), *start),
            (t.Declaration, "noise", name, indices, None, None, *start, self.clause()),
            (t.Assignment, kind, name, indices, value(), self.clause()),
            (t.Require, value(), self.clause()),
            (t.Phase, name, self.maybe(value)),
            (t.Jump, name, indices, value(), self.name()),
            (t.Stop, value()),
            (t.Observe, value(), value(), value()),
            (t.Objective, "minimize", value()),
            (t.SolveWith, name, self.some(lambda: (self.name(), value()), 0)),
        ]
        return node(*self.pick(choices))


def node(kind, *fields):
    return kind(*fields, **HERE)


def descendants(value):
    if isinstance(value, t.Node):
        yield value
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    if isinstance(value, tuple):
        for child in value:
            yield from descendants(child)


@pytest.mark.parametrize("seed", range(4))
def test_printed_statements_parse_back(seed):
    trees = Trees(seed)
    statements = tuple(trees.statement() for _ in range(150))
    assert parse(unparse(statements), "a.oc").statements == statements


def test_printed_expressions_parse_back_and_need_each_parenthesis():
    trees = Trees(0)
    for _ in range(300):
        expression = trees.expression(3)
        text = unparse(expression)
        assert parse_expression(text, "a")[1] == expression
        for group in re.finditer(r"\(([^()]*)\)", text):
            bare = f"{text[: group.start()]} {group[1]} {text[group.end() :]}"
            assert parse_expression(bare, "a")[1] != expression


def test_the_examples_parse_and_each_span_holds_its_own_expression():
    parsed = parse(EXAMPLES, "examples.oc")
    assert not parsed.diagnostics
    assert parse(unparse(parsed.statements), "a.oc").statements == parsed.statements
    for part in descendants(parsed.statements):
        if isinstance(part, t.Expression) and getattr(part, "bracketed", True):
            assert parse_expression(parsed.source.excerpt(part.span, 200), "a")[1] == part


PIECES = [
    *"()[]{},'\"=~+-*/^@<>.:;#!%\\\n\r\t \0²≤∞’−\u0301\ud800🙂1x",
    *["..", "...", " if ", " else ", " for ", " in ", " not ", " during ", " at ", "next", "state ", "\n\n"],
]


@pytest.mark.parametrize("seed", range(4))
def test_mutated_files_give_diagnostics_and_never_raise(seed):
    rng = random.Random(seed)
    lines = EXAMPLES.splitlines()
    refused = 0
    for _ in range(500):
        text = "\n".join(rng.sample(lines, 3))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(text) + 1)
            text = (
                text[:at] + rng.choice(["", rng.choice(PIECES)]) + text[at + rng.choice([0, 0, 1, 5, 40]) :]
            )
        parsed = parse(text, "a.oc")
        assert len(parsed.diagnostics) == sum(isinstance(part, t.Broken) for part in parsed.statements)
        for diagnostic in (*parsed.diagnostics, *parse_expression(text, "a")[2]):
            assert 1 <= diagnostic.span.column <= len(parsed.source.lines[diagnostic.span.line - 1]) + 1
            assert diagnostic.fix
            assert all(line.isprintable() for line in parsed.source.render(diagnostic).split("\n"))
        if parsed.diagnostics:
            refused += 1
        else:
            assert parse(unparse(parsed.statements), "a.oc").statements == parsed.statements
    assert refused > 250

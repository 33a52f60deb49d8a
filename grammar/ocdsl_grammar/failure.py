"""The place where the parser stopped, and the tokens round it."""

from dataclasses import dataclass
from functools import cached_property

from ocdsl_grammar.diagnostics import Diagnostic, Span, shorten
from ocdsl_grammar.scanner import CLOSER_OF, CLOSERS, KEYWORDS, Token


@dataclass(frozen=True)
class Failure:
    """A statement's tokens, and the one that fits no rule; `index` is past the last if it ends early."""

    tokens: list[Token]
    index: int
    expected: frozenset[str]  # the kinds that would have fitted
    keyword: str | None  # "" for dynamics, None for a lone expression

    def at(self, step: int) -> Token:
        """The token `step` places on from the failure; beyond either end, an empty one."""
        if 0 <= self.index + step < len(self.tokens):
            return self.tokens[self.index + step]
        _, _, line, column = self.tokens[-1].span
        return Token("", "", "", Span(line, column, line, column + 1), 0)

    @property
    def kind(self) -> str:
        return self.at(0).kind

    @property
    def before(self) -> str:
        return self.at(-1).kind

    def word(self, step: int) -> str:
        return shorten(self.at(step).text)

    @cached_property
    def passed(self) -> set[str]:
        """The kinds of token that come before the failure."""
        return {token.kind for token in self.tokens[: self.index]}

    @cached_property
    def open(self) -> list[int]:
        """The steps back to the brackets that are open, the innermost last."""
        steps = []
        for step, token in enumerate(self.tokens[: self.index], -self.index):
            if token.kind in CLOSER_OF:
                steps.append(step)
            elif token.kind in CLOSERS:
                steps.pop()
        return steps

    @property
    def bracket(self) -> str:
        return self.at(self.open[-1]).kind if self.open else ""

    @property
    def before_bracket(self) -> str:
        return self.at(self.open[-1] - 1).kind if self.open else ""

    @property
    def after_head(self) -> bool:
        """Whether the failure follows the name that an item starts with."""
        starts_item = self.at(-2).kind in KEYWORDS | {",", ""}
        return self.keyword is not None and self.before == "NAME" and starts_item and not self.open

    def says(self, message: str, fix: str, first: int = 0, last: int | None = None) -> Diagnostic:
        end = self.at(first if last is None else last).span
        return Diagnostic(Span(*self.at(first).span[:2], *end[2:]), message, fix)

"""Places in a file, and what is wrong at them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple


class Span(NamedTuple):
    """A stretch of text. Lines and columns count characters from 1; the end column is exclusive."""

    line: int
    column: int
    end_line: int
    end_column: int

    def covers(self, other: "Span") -> bool:
        return self[:2] <= other[:2] and other[2:] <= self[2:]


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """One mistake: where, what, and how to mend it."""

    span: Span
    message: str
    fix: str
    severity: Literal["error", "warning"] = "error"


@dataclass(frozen=True)
class Source:
    """A problem's text, with its line ends as `\\n`, and the name that messages give it."""

    name: str
    text: str

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def excerpt(self, span: Span, width: int = 60) -> str:
        """The text of `span` on its first line, shortened to quote in a message."""
        line = self.lines[span.line - 1]
        whole = span.end_line == span.line
        text = line[span.column - 1 : span.end_column - 1 if whole else None].strip()
        return text if whole and len(text) <= width else text[: width - 1] + "…"

    def render(self, diagnostic: Diagnostic) -> str:
        """The message, its line, and carets under the place."""
        span = diagnostic.span
        line = self.lines[span.line - 1]
        end = span.end_column if span.end_line == span.line else len(line) + 1
        gutter = f"  {span.line} | "
        carets = " " * (span.column - 1) + "^" * max(1, end - span.column)
        return (
            f"{self.name}:{span.line}:{span.column}: {diagnostic.severity}: {diagnostic.message}\n"
            f"{gutter}{line}\n{'| ':>{len(gutter)}}{carets} {diagnostic.fix}"
        )

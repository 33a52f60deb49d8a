"""Places in a file, and what is wrong at them."""

import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

_WINDOW = 120  # characters of a long line that a message shows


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
        line = self.lines[span.line - 1] if span.line <= len(self.lines) else ""
        end = span.end_column - 1 if span.end_line == span.line else len(line)
        before, marked, after = map(_visible, _window(line, span.column - 1, end))
        gutter = f"  {span.line} | "
        carets = " " * _width(before) + "^" * max(1, _width(marked))
        heading = f"{self.name}:{span.line}:{span.column}: {diagnostic.severity}: {diagnostic.message}"
        return "\n".join(
            [
                _visible(heading),
                f"{gutter}{before}{marked}{after}".rstrip(),
                f"{'| ':>{len(gutter)}}{carets} {_visible(diagnostic.fix)}".rstrip(),
            ]
        )


def shorten(text: str, width: int = 40) -> str:
    """`text`, cut to quote in a message."""
    return text if len(text) <= width else text[: width - 1] + "…"


def _window(line: str, start: int, end: int) -> tuple[str, str, str]:
    """The parts of `line` before, within and after `start:end`, each cut short if the line is long."""
    before, marked, after = line[:start], line[start:end], line[end:]
    if len(line) <= _WINDOW:
        return before, marked, after
    third = _WINDOW // 3
    before = before if len(before) <= third else "…" + before[1 - third :]
    return before, shorten(marked, third), shorten(after, third) if len(marked) <= third else ""


def _visible(text: str) -> str:
    """`text` with nothing that a terminal would obey or hide."""
    return "".join(
        c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text.replace("\t", "    ")
    )


def _width(text: str) -> int:
    """The cells that `text` fills in a terminal."""
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)

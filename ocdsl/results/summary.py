"""What a reader is shown of a result, laid out for the terminal or as HTML."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

_WIDTH, _LABEL = 100, 11


@dataclass(frozen=True)
class Table:
    columns: Sequence[Sequence[str]]  # each starts with its heading
    omitted: str = ""  # what there is beyond them
    words: bool = False  # rather than numbers, which line up on the right
    narrowest: int = 9

    def __str__(self) -> str:
        widths = [max(self.narrowest, *map(len, column)) + 2 for column in self.columns]
        pad = str.ljust if self.words else str.rjust
        lines = ["".join(map(pad, row, widths)).rstrip() for row in zip(*self.columns, strict=True)]
        return "\n".join(lines + [f"  and {self.omitted}"] * bool(self.omitted))

    def html(self) -> str:
        side = "left" if self.words else "right"
        head, *rows = zip(*self.columns, strict=True)
        body = "".join(f"<tr>{_cells('td', side, row)}</tr>" for row in rows)
        omitted = f"<p>and {escape(self.omitted.partition(';')[0])}</p>" if self.omitted else ""
        return (
            f"<table><thead><tr>{_cells('th', side, head)}</tr></thead><tbody>{body}</tbody></table>{omitted}"
        )


@dataclass(frozen=True)
class Summary:
    facts: Sequence[tuple[str, str]] = ()  # labelled; one with no text is left out
    tables: Sequence[Table] = ()
    remarks: Sequence[str] = ()

    def __str__(self) -> str:
        indent = max([_LABEL, *(len(label) + 1 for label, _ in self.facts)])
        facts = [_wrapped(text, label.ljust(indent), " " * indent) for label, text in self.facts if text]
        remarks = [_wrapped(remark, "", "  ") for remark in self.remarks]
        return "\n\n".join(filter(None, ["\n".join(facts), *map(str, self.tables), "\n".join(remarks)]))

    def html(self) -> str:
        facts = "".join(
            f"<tr>{_cells('th', 'left', [label])}{_cells('td', 'left', [text])}</tr>"
            for label, text in self.facts
            if text
        )
        parts = [f"<table>{facts}</table>"] * bool(facts) + [table.html() for table in self.tables]
        parts += [f"<p>{escape(remark)}</p>" for remark in self.remarks]
        # The classes keep MathJax away from a `$` in a file's text.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _wrapped(text: str, first: str, rest: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)


def _cells(tag: str, side: str, texts: Sequence[str]) -> str:
    return "".join(f'<{tag} style="text-align: {side}">{escape(text)}</{tag}>' for text in texts)

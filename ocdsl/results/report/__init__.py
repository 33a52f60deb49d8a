"""A result as one HTML page that needs no network. This part is light, so that each result may import it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple, Protocol

from ocdsl.model.model import Model
from ocdsl.results.summary import Summary

SUFFIXES = (".html", ".htm")


class Posed(Protocol):
    """A Problem."""

    @property
    def model(self) -> Model: ...


class Contents(NamedTuple):
    summary: Summary
    drawn: Sequence[Any]  # each has a `plot`
    origin: Mapping[str, Any]  # empty, for a result that keeps nothing of its problem
    diagnostics: Mapping[str, Any]
    seed: int | None


class Reported:
    """A result that can write its report."""

    def report(self, path: str | PathLike[str] | None = None, problem: Posed | None = None) -> str:
        """One self-contained HTML page, which is written to `path` if one is given.

        A simulation or a density keeps nothing of its `problem`: give it, to have it and its equations shown.
        """
        from ocdsl.results.files import destination, write_atomically
        from ocdsl.results.report.page import page

        target = None if path is None else destination(path, SUFFIXES)
        text = page(self.contents(), problem.model if problem else None)
        if target:
            write_atomically(target, lambda file: file.write(text.encode(errors="replace")))
        return text

    def contents(self) -> Contents:
        """What its report shows."""
        from ocdsl.results.text import summarize

        result: Any = self
        origin, diagnostics = (getattr(self, name, {}) for name in ("origin", "diagnostics"))
        return Contents(summarize(result), [self], origin, diagnostics, getattr(self, "seed", None))

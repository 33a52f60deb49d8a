"""What is raised for a mistake of the user's."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

from ocdsl_grammar.diagnostics import Diagnostic, Source


class ProblemError(Exception):
    """A bad file, a bad option, or a method that does not apply."""

    def __init__(self, message: str, diagnostics: Sequence[Diagnostic] = ()) -> None:
        super().__init__(message)
        self.diagnostics = tuple(diagnostics)

    @classmethod
    def at(cls, source: Source, *diagnostics: Diagnostic) -> "ProblemError":
        return cls("\n".join(map(source.render, diagnostics)), diagnostics)

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of a traceback."""
        return (str(self) if self.diagnostics else f"error: {self}").splitlines()

    def to_dict(self) -> dict[str, Any]:
        """What `ocdsl check --json` prints for a file with mistakes."""
        return {"ok": False, "message": str(self), "diagnostics": list(map(as_dict, self.diagnostics))}


def as_dict(diagnostic: Diagnostic) -> dict[str, Any]:
    words = {key: getattr(diagnostic, key) for key in ("severity", "message", "fix")}
    return words | diagnostic.span._asdict()


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    """The fix for a name that is not known."""
    names = list(known)
    close = [name for name in names if name.casefold() == word.casefold()]
    close = close or difflib.get_close_matches(word, names[:2000], n=1)
    return f"did you mean '{close[0]}'?" if close else otherwise

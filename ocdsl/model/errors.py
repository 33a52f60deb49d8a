"""What is raised for a mistake of the user's."""

import difflib
from collections.abc import Iterable, Sequence

from ocdsl_grammar.diagnostics import Diagnostic, Source


class ProblemError(Exception):
    """A bad file, a bad option, or a method that does not apply."""

    def __init__(self, message: str, diagnostics: Sequence[Diagnostic] = ()) -> None:
        super().__init__(message)
        self.diagnostics = tuple(diagnostics)

    @classmethod
    def at(cls, source: Source, *diagnostics: Diagnostic) -> "ProblemError":
        return cls("\n".join(map(source.render, diagnostics)), diagnostics)


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    """The fix for a name that is not known."""
    names = list(known)
    close = [name for name in names if name.casefold() == word.casefold()]
    close = close or difflib.get_close_matches(word, names[:2000], n=1)
    return f"did you mean '{close[0]}'?" if close else otherwise

"""Closed forms, by constructions of bounded cost. Each is checked by value, and left out if it fails."""

import contextlib
from collections.abc import Collection

from ocdsl.derive.structure import Unfit
from ocdsl.derive.symbolic.closed.extremal import write_extremal
from ocdsl.derive.symbolic.closed.gaussian import write_gaussian
from ocdsl.derive.symbolic.closed.regulator import write_cost_to_go
from ocdsl.derive.symbolic.page import Page
from ocdsl.derive.symbolic.riccati import MOST_ENTRYWISE, Regulator
from ocdsl.model.flat import size

__all__ = ["write_cost_to_go", "write_extremal", "write_shared"]


def write_shared(page: Page, forms: Collection[str]) -> None:
    """Those that solve more than one form, and so are written once after them all."""
    solved_by_riccati = any(form in forms for form in ("hjb", "bellman", "linear-bellman"))
    if solved_by_riccati and "riccati" not in forms and size(page.scope.model.x) <= MOST_ENTRYWISE:
        with contextlib.suppress(Unfit):
            write_cost_to_go(page, Regulator(Page(page.scope)))
    if "fokker-planck" in forms or "backward-drift" in forms:
        write_gaussian(page)

"""Names for what a derivation introduces, none of which can be taken for one of the user's."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ocdsl.lowering.held import Sym
from ocdsl.model.expr import Expr
from ocdsl.model.model import Model

_GREEK_WORDS = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon "
    "phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
GREEK = dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", _GREEK_WORDS.split(), strict=True))
_SPELLED = str.maketrans(GREEK)


@dataclass(frozen=True)
class Moment:
    """The name of a quantity at one time."""

    name: str
    time: Sym


@dataclass(frozen=True)
class Slope:
    """The name of a partial derivative. Each variable takes as many of the indices as it has axes."""

    name: str
    variables: tuple[tuple[str, int], ...]


def declared(model: Model) -> list[Expr]:
    """The user's symbols."""
    chosen, drawn = (*model.states, *model.controls, *model.variables), (*model.noises, *model.unknowns)
    return [*model.param_values, model.time.symbol, *(q.symbol for q in chosen), *(r.symbol for r in drawn)]


class Names:
    def __init__(self, model: Model) -> None:
        quantities = (*model.states, *model.controls, *model.variables)
        own = (
            [symbol.name for symbol in declared(model)]
            + [*model.lets]
            + [phase.name for phase in model.phases]
        )
        own += [label for quantity in quantities for label in quantity.set.labels]
        self.params = {param.symbol.name for param in model.params}
        groups = (model.x, model.u, model.w)
        self.kinds = {s.name: k + 1 for k, group in enumerate(groups) for s in group}  # and then by these
        self.meanings: dict[str, Moment | Slope] = {}
        self.ranks: dict[str, int] = {}  # a sum is ordered by these, as H is by its costates
        self._taken = {_spelled(name) for name in own}
        self._stems = {_spelled(name.split("_")[0]) for name in own}
        self._counts: dict[str, int] = {}

    def fresh(self, *wishes: str) -> str:
        """The first of these names that is free; failing that, the first of them with a number."""
        name = next((wish for wish in wishes if _spelled(wish) not in self._taken), None)
        stem = re.sub(r"(?<=\D)1$", "", wishes[0])
        while name is None or _spelled(name) in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}{self._counts[stem]}"
        self._taken.add(_spelled(name))
        return name

    def stem(self, *wishes: str) -> str:
        """A free name that none of the user's extends with a subscript, so that it can head a family."""
        numbered = (f"{wishes[0]}{n}" for n in itertools.count(1))
        free = (name for name in itertools.chain(wishes, numbered) if _spelled(name) not in self._stems)
        return self.fresh(next(name for name in free if _spelled(name) not in self._taken))

    def ranked(self, name: str) -> str:
        self.ranks.setdefault(name, len(self.ranks) + 1)
        return name

    def slope(self, wish: str, name: str, variables: Sequence[tuple[str, int]]) -> str:
        found = self.fresh(wish)
        self.meanings[found] = Slope(name, tuple(variables))
        return found


def _spelled(name: str) -> str:
    """`λ`, `lambda` and `lambda_` read alike."""
    return name.translate(_SPELLED).rstrip("_")

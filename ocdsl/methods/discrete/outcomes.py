"""The joint outcomes of distributions that take separate values, numbered from 0."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ocdsl.derive.structure import Unfit
from ocdsl.methods.discrete.space import digits, looked_up
from ocdsl.methods.sampling.laws import log_density
from ocdsl.model.arrays import row
from ocdsl.model.expr import Expr
from ocdsl.model.graph import ONE, ZERO, apply, combine, index, opened, stack, tabulate, where
from ocdsl.model.model import SEPARATE_LAWS, Distribution

_MOST_ELEMENTS = 62
_SPREADS = 9  # a Poisson count is cut off this many standard deviations up, and some more: 1e-17 is lost


class Outcomes:
    """`greatest` gives the most that an argument of a law can be."""

    def __init__(self, laws: Mapping[Expr, Distribution], greatest: Callable[[Expr], float]) -> None:
        self._elements: dict[Expr, list[Distribution]] = {}
        self.counts: list[int] = []
        for name, law in laws.items():
            if law.name not in SEPARATE_LAWS:
                raise Unfit(law.span, f"'{name.name}' takes real values")
            if name.size > _MOST_ELEMENTS:
                raise Unfit(law.span, f"the {name.size} elements of '{name.name}' have too many outcomes")
            self._elements[name] = [
                Distribution(law.name, tuple(row(a, *(i + 1 for i in at)) for a in law.arguments), law.span)
                for at in np.ndindex(name.shape)
            ]
            self.counts += [_count(element, greatest) for element in self._elements[name]]
        self.size = math.prod(self.counts)

    def decode(self, number: Expr) -> tuple[dict[Expr, Expr], list[Expr]]:
        """The values of the outcome with this number, and each element's chance of its value."""
        places, values, chances = zip(digits(number, self.counts), self.counts, strict=True), {}, []
        for name, elements in self._elements.items():
            pairs = [_outcome(element, *next(places)) for element in elements]
            values[name] = stack([value for value, _ in pairs], name.shape)
            chances += [chance for _, chance in pairs]
        return values, chances


def joint(chances: Sequence[Expr]) -> Expr:
    """NaN if any is negative, so that two of those cannot pass for a chance."""
    return combine(
        "mul", [ONE, *(where(apply("le", -1e-12, c), apply("max", c, ZERO), math.nan) for c in chances)]
    )


def _count(law: Distribution, greatest: Callable[[Expr], float]) -> int:
    if law.name in ("choice", "bernoulli"):
        return law.arguments[0].size if law.name == "choice" else 2
    most = greatest(law.arguments[0])
    if not 0 <= most < 1e9:
        raise Unfit(law.span, f"the first argument of '{law.name}' comes to {most:g}")
    return 1 + math.ceil(most if law.name == "binomial" else most + _SPREADS * math.sqrt(most) + 12)


def _outcome(law: Distribution, digit: Expr, count: int) -> tuple[Expr, Expr]:
    if law.name == "choice":
        return opened(looked_up(law.arguments[0], digit)), opened(looked_up(law.arguments[1], digit))
    if law.name == "bernoulli":
        return digit, where(apply("eq", digit, 1), law.arguments[0], 1 - law.arguments[0])
    if all(argument.constant for argument in law.arguments):
        k = index(1, count)
        return digit, looked_up(tabulate([k], apply("exp", log_density(law, k - 1))), digit)
    return digit, apply("exp", log_density(law, digit))

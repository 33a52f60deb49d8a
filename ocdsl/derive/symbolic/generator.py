"""The generator of the process: f·∇ + Tr(D ∇²)/2, where D dt is the covariance of the states' increments."""

from collections.abc import Mapping, Sequence

from ocdsl.derive.symbolic.scope import Scope
from ocdsl.derive.temperature import covariance_times
from ocdsl.model.arrays import broadcast, inner
from ocdsl.model.calculus import derivative, partial
from ocdsl.model.expr import Expr
from ocdsl.model.graph import ZERO, apply, get, indices, reduce, substitute, symbol


class Covariance:
    """D, as its product with a vector, so that a large family never becomes a matrix."""

    def __init__(
        self, states: Sequence[Expr], diffusions: Sequence[Expr], variances: Mapping[Expr, Expr]
    ) -> None:
        noisy = {x: d for x, d in zip(states, diffusions, strict=True) if not d.symbols.isdisjoint(variances)}
        self._vector = {x: symbol(f"vector {x.name}", "auxiliary", x.shape) for x in noisy}
        pulled = apply("add", ZERO, *(inner(self._vector[x], d) for x, d in noisy.items()))
        to = {w: broadcast(ZERO, w.shape) for w in pulled.symbols if w.mentions("increment", "noise")}
        to |= {w: covariance_times(nu, derivative(pulled, w)) for w, nu in variances.items()}
        self._product = {x: substitute(d, to) for x, d in noisy.items()}

    @classmethod
    def of(cls, scope: Scope) -> "Covariance":
        diffusions = [state.dynamics[0].diffusion for state in scope.model.states]
        return cls(
            scope.model.x, diffusions, {noise.symbol: noise.law.arguments[0] for noise in scope.noises}
        )

    def mentions(self, symbols: Sequence[Expr]) -> bool:
        return any(not product.symbols.isdisjoint(symbols) for product in self._product.values())

    def pairs(self) -> list[tuple[Expr, Expr]]:
        """The states that have a block of D."""
        return [(a, b) for a, e in self._product.items() for b, v in self._vector.items() if v in e.symbols]

    def block(self, a: Expr, b: Expr) -> Expr:
        if a not in self._product or b not in self._vector:
            return broadcast(ZERO, a.shape + b.shape)
        return derivative(self._product[a], self._vector[b])

    def times(self, a: Expr, vector: Mapping[Expr, Expr]) -> Expr:
        """The part of D·vector that belongs to the state `a`."""
        product = self._product.get(a, broadcast(ZERO, a.shape))
        return substitute(product, {v: vector[b] for b, v in self._vector.items() if v in product.symbols})

    def spread(self, scope: Scope, function: Expr) -> Expr:
        """∇ᵀD ∇: the variance per unit time of an unknown function of the state."""
        slopes = {x: scope.slope(function, x) for x in self._vector}
        return apply("add", ZERO, *(inner(slope, self.times(x, slopes)) for x, slope in slopes.items()))

    def divergence(self, a: Expr, laws: Mapping[tuple[Expr, Expr], Expr]) -> Expr:
        """The sum over j of ∂D[a, j]/∂x[j], where `laws[u, x]` stands for ∂u/∂x."""
        if a not in self._vector:
            return broadcast(ZERO, a.shape)
        terms = []
        for b, product in self._product.items():
            over = indices(b.shape)
            element = get(product, *over)
            terms.append(reduce("sum", over, partial(element, b, over)))
            for u, slope in ((u, slope) for (u, x), slope in laws.items() if x is b):
                at = indices(u.shape)
                terms.append(reduce("sum", at + over, partial(element, u, at) * get(slope, *at, *over)))
        return derivative(apply("add", ZERO, *terms), self._vector[a])

    def curvature(self, scope: Scope, function: Expr) -> Expr:
        """Tr(D ∇²)/2 of an unknown function."""
        order = {x: k for k, x in enumerate(self._vector)}
        upper = [(a, b) for a, b in self.pairs() if order[a] <= order[b]]
        terms = (inner(self.block(a, b), scope.slope(function, a, b)) / (1 + (a is b)) for a, b in upper)
        return apply("add", ZERO, *terms)


def generator(scope: Scope, function: Expr, drifts: Sequence[Expr]) -> Expr:
    """The rate at which the process changes the mean of an unknown function of the state."""
    flows = [inner(drift, scope.slope(function, x)) for x, drift in zip(scope.model.x, drifts, strict=True)]
    return apply("add", *flows, Covariance.of(scope).curvature(scope, function))

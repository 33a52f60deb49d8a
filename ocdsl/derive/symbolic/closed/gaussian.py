"""The density of a linear process whose noise has a fixed size: a Gaussian."""

import itertools

import sympy as sp

from ocdsl.derive.structure import Feature
from ocdsl.derive.symbolic.algebra import affine, neat, size
from ocdsl.derive.symbolic.closed.checks import solves
from ocdsl.derive.symbolic.closed.flow import flow
from ocdsl.derive.symbolic.generator import Covariance
from ocdsl.derive.symbolic.notation import Root
from ocdsl.derive.symbolic.page import Page
from ocdsl.derive.symbolic.scope import Scope
from ocdsl.lowering.held import Sym
from ocdsl.model import flat
from ocdsl.model.expr import Expr
from ocdsl.model.model import State

_MOST_STATES = 2
_LONGEST = 150
_LOSSES = (Feature.BOUNDED_STATE, Feature.PERIODIC, Feature.REFLECTING, Feature.STOP, Feature.OBSERVATIONS)


def write_gaussian(page: Page) -> None:
    scope, model = page.scope, page.scope.model
    if model.controls or model.constraints or scope.has(*_LOSSES) or flat.size(model.x) > _MOST_STATES:
        return
    x, starts = scope.flat(model.x), [_start(scope, state) for state in model.states]
    drift = affine(scope.flat([state.dynamics[0].rate for state in model.states]), x)
    noise = _covariance(scope)
    if drift is None or None in starts or any(part.has(scope.t, *x) for part in (*drift, noise)):
        return
    (A, b), n = drift, len(x)
    head, spread = scope.letter("mean", "m", "μ"), scope.letter("covariance", "v", "Σ", "C")
    names = [scope.text(element).translate({ord(c): None for c in "[], "}) for element in x]
    mean = sp.Matrix([scope.lower(scope.member(head, name) if n > 1 else head) for name in names])
    pairs = list(itertools.combinations_with_replacement(range(n), 2))
    cells = {
        (i, j): scope.lower(scope.member(spread, f"{names[i]}_{names[j]}") if n > 1 else spread)
        for i, j in pairs
    }
    V = sp.Matrix(n, n, lambda i, j: cells[min(i, j), max(i, j)])
    centres, variances = zip(*(pair for start in starts for pair in start or ()), strict=True)
    rates = dict(zip(mean, A * mean + b, strict=True)) | {
        cells[at]: (A * V + V * A.T + noise)[at] for at in pairs
    }
    first = sp.Matrix([*centres, *(variances[i] if i == j else 0 for i, j in pairs)])
    elapsed = sp.Dummy()
    system = affine(list(rates.values()), list(rates))
    path = system and flow(scope, *system, first, elapsed)
    found = {} if path is None else dict(zip(rates, map(neat, path), strict=True))
    if (
        not found
        or any(size(e) > _LONGEST for e in found.values())
        or not solves(scope, found, rates, elapsed, 0.3)
    ):
        return
    found = {
        name: e.xreplace({elapsed: scope.t - scope.lower(model.time.start)}) for name, e in found.items()
    }
    page.section("Closed form of the density")
    page.say("The state is Gaussian, with this mean and ", "covariance:" if n > 1 else "variance:")
    for name, value in found.items():
        page.equate(name, value)
    page.keep("mean", sp.ImmutableMatrix(mean).xreplace(found))
    page.keep("covariance", sp.ImmutableMatrix(V).xreplace(found))
    if n == 1:
        density = sp.exp(-((x[0] - mean[0]) ** 2) / (2 * V[0])) / Root(2 * sp.pi * V[0])
        page.equate(scope.lower(scope.letter("density")), density)
        page.keep("density", density.xreplace(found))
        backward = (A * sp.Matrix(x) + b)[0] + noise[0] * (x[0] - mean[0]) / V[0]
        page.say("The backward drift is ", backward, ".")
        page.keep("gaussian_drift", backward.xreplace(found))


def _start(scope: Scope, state: State) -> list[tuple[Sym, Sym]] | None:
    """The mean and the variance of each element."""
    if isinstance(state.start, Expr):
        return [(value, sp.S.Zero) for value in scope.flat([state.start])]
    if state.start is None or state.start.name != "normal":
        return None
    mean, sd = state.start.arguments
    return list(zip(scope.flat([mean]), scope.flat([sd**2]), strict=True))


def _covariance(scope: Scope) -> Sym:
    covariance, x = Covariance.of(scope), scope.model.x
    blocks = [[sp.Matrix(a.size, b.size, scope.flat([covariance.block(a, b)])) for b in x] for a in x]
    return sp.Matrix.vstack(*(sp.Matrix.hstack(*row) for row in blocks))

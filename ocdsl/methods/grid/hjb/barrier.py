"""How far one point of the lattice is from meeting the `require`s, as kernel IR."""

from collections.abc import Mapping, Sequence
from functools import reduce

from ocdsl.lowering.kernel import Scope
from ocdsl.model.calculus import partial
from ocdsl.model.expr import Expr
from ocdsl_codegen import BOOL, Value, maths, select

_FAR = 1e30


def depth(test: Expr, at: Scope, units: Mapping[Expr, Value]) -> Value:
    """The distance to where the test holds, to first order, with each symbol measured in its unit."""
    if test.op in ("and", "or"):
        join = maths.maximum if test.op == "and" else maths.minimum
        return reduce(join, (depth(part, at, units) for part in test.args))
    distance = at(test).like(_FAR)
    if test.op in ("le", "lt") and not test.symbols.isdisjoint(units):
        gap = test.args[0] - test.args[1]
        estimate = at(gap) / maths.sqrt(_square([at(partial(gap, s)) * unit for s, unit in units.items()]))
        distance = select(estimate < _FAR, estimate, _FAR)
    return select(at(test, BOOL), 0, distance)


def towards(test: Expr, at: Scope, controls: Sequence[Expr]) -> list[Value]:
    """The Newton step of these controls to the nearest place where the test holds."""
    zero = at(test).like(0)
    steps = [zero for _ in controls]
    if test.op in ("and", "or"):
        steps = towards(test.args[0], at, controls)
        for part in test.args[1:]:
            other = towards(part, at, controls)
            nearer = _square(other) < _square(steps)
            taken = nearer if test.op == "or" else ~nearer
            steps = [select(taken, new, old) for new, old in zip(other, steps, strict=True)]
    elif test.op in ("le", "lt") and not test.symbols.isdisjoint(controls):
        gap = test.args[0] - test.args[1]
        slopes = [at(partial(gap, u)) for u in controls]
        length = at(gap) / _square(slopes)
        steps = [select(abs(length) < _FAR, -length * slope, _FAR) for slope in slopes]
    else:
        steps = [zero + _FAR for _ in controls]
    return [select(at(test, BOOL), 0, step) for step in steps]


def _square(vector: Sequence[Value]) -> Value:
    return reduce(Value.__add__, (entry * entry for entry in vector))

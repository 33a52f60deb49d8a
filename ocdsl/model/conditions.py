"""Taking apart a condition into the comparisons that must all hold."""

from dataclasses import dataclass

from ocdsl.model.expr import Expr, postorder
from ocdsl.model.graph import ONE, ZERO, apply, gathered, opened, rebuild

_OPPOSITE = {"lt": "le", "le": "lt", "eq": "ne", "ne": "eq"}


@dataclass(frozen=True)
class Relation:
    """For all values of the indices `over` at which `guard` holds, `test` must hold.

    `test.op` is `lt`, `le` or `eq`, or something that is no comparison, such as `or`.
    """

    over: tuple[Expr, ...]
    guard: Expr  # it may depend on time and on the path; `guard.constant` says that it does not
    test: Expr

    @property
    def residual(self) -> Expr:
        """Of a comparison: left minus right, with one axis an index."""
        return gathered(self.over, self.test.args[0] - self.test.args[1])

    @property
    def mask(self) -> Expr:
        """The guard, in the shape of the residual."""
        return gathered(self.over, self.guard)


def relations(condition: Expr) -> list[Relation]:
    found = []
    pending = [Relation((), ONE, condition)]
    while pending:
        item = pending.pop()
        over, guard, test = item.over, item.guard, opened(item.test)
        if test.op == "not" and test.args[0].op in _OPPOSITE:
            test = apply(_OPPOSITE[test.args[0].op], *reversed(test.args[0].args))
        if test.op == "and":
            pending += [Relation(over, guard, arg) for arg in reversed(test.args)]
        elif test.op == "all":
            pending.append(Relation((*over, test.data), guard, test.args[0]))
        elif cases := _cases(test):
            pending += [Relation(over, apply("and", guard, when), then) for when, then in reversed(cases)]
        elif test is not ONE and guard is not ZERO:
            found.append(Relation(over, guard, test))
    return found


def relaxed(condition: Expr, slack: float) -> Expr:
    """With this relative slack in each `<=`, so that a path may ride it in spite of rounding."""

    def parts(e: Expr) -> tuple[Expr, ...]:
        return e.args if e.op in ("and", "or", "all", "any") else ()

    done: dict[Expr, Expr] = {}
    for e in postorder(condition, children=parts):
        if e.op == "le" and e.mentions("state", "control"):
            small, large = e.args
            done[e] = apply(
                "le", small, large + slack * (1 + apply("min", *(apply("abs", a) for a in e.args)))
            )
        else:
            done[e] = rebuild(e, [done[arg] for arg in e.args]) if parts(e) else e
    return done[condition]


def _cases(test: Expr) -> list[tuple[Expr, Expr]]:
    """An implication, whether it is written with `if` or as `t < 1 or …`."""
    if test.op == "where":
        return [(test.args[0], test.args[1]), (apply("not", test.args[0]), test.args[2])]
    if test.op == "or":
        for excuse, duty in (test.args, test.args[::-1]):
            if not excuse.whole and all(s.data.kind in ("param", "time") for s in excuse.symbols):
                return [(apply("not", excuse), duty)]
    return []

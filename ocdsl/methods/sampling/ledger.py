"""What a path keeps track of beside its state: its costs, its walls, and whether it has stopped."""

from ocdsl.methods.sampling.process import DT, END, LUCK, TEMPERATURE, Updates
from ocdsl.methods.sampling.requirements import Requirements
from ocdsl.methods.sampling.walls import Region, Step, infinite, inside_bounds, negated
from ocdsl.model.arrays import reduce_all
from ocdsl.model.expr import Expr
from ocdsl.model.functionals import Cost
from ocdsl.model.graph import (
    INF,
    NAN,
    ONE,
    ZERO,
    apply,
    combine,
    substitute,
    symbol,
    where,
)

_LIVE, _SURVIVAL, _PENALTY, _PATIENCE, _STOPPING, _STOP_TIME = (
    symbol(f"path {name}", "auxiliary")
    for name in ("live", "survival", "penalty", "patience", "stop", "time")
)


class Ledger:
    """One path's bookkeeping. A register is there only if the problem needs it."""

    def __init__(self, step: Step, terms: list[Cost]) -> None:
        model = self.model = step.model
        self.step, self.time, self.required = step, model.time.symbol, Requirements(model)
        self.accounts = {symbol(f"term {k}", "auxiliary"): term for k, term in enumerate(terms)}
        allowed = [constraint.condition for constraint in model.constraints if not constraint.once]
        allowed += [inside_bounds(model, state) for state in model.states]
        allowed += [negated(infinite(model, term.running)) for term in terms]
        condition = combine("and", [ONE, *allowed])
        # Steps see a wall in their middle, which misses one that stands only at the very end.
        self.allowed_at_end = substitute(condition, {self.time: model.time.end})
        if self.allowed_at_end is condition or model.endless:
            self.allowed_at_end = ONE
        self.walls = None if condition is ONE else Region(step, condition)
        self.going = Region(step, negated(model.stop.condition)) if model.stop else None
        self.live = apply("lt", 0, _LIVE) if self.walls or self.going else ONE
        self.waypoints: dict[Expr, dict[Expr, Expr]] = {}
        charges = {account: term.waypoints for account, term in self.accounts.items()}
        for account, costs in (charges | {_PENALTY: self.required.waypoints}).items():
            for time, charge in costs.items():
                self.waypoints.setdefault(time, {})[account] = substitute(charge, {self.time: time})

    def start(self) -> Updates:
        t0 = self.model.time.start
        start = {account: term.initial for account, term in self.accounts.items()}
        start[_PENALTY] = self.required.initial
        for time, charges in self.waypoints.items():
            start |= {
                a: start[a] + where(apply("eq", time, t0), charge, ZERO) for a, charge in charges.items()
            }
        if self.walls:
            start |= {_LIVE: ONE, _SURVIVAL: ONE}
        if self.going:
            start |= {_LIVE: ONE, _PATIENCE: 1 / LUCK, _STOPPING: ZERO, _STOP_TIME: self.model.time.end}
        return start

    def updates(self) -> Updates:
        updates, moving, stays = {}, self.live, ONE
        if self.going:
            # The path stops when its chance of having gone on falls below its luck.
            stays = self.going.survival
            updates[_PATIENCE] = _PATIENCE * stays
            moving = apply("and", self.live, apply("le", 1, updates[_PATIENCE]))
            updates |= {_LIVE: moving, _STOPPING: apply("and", self.live, apply("not", moving))}
        if self.walls:
            # A wall that is also where the process stops must not count a second time.
            survives = apply("min", self.walls.survival / stays, ONE)
            updates[_SURVIVAL] = where(moving, _SURVIVAL * survives, _SURVIVAL)
            updates[_LIVE] = apply("and", moving, apply("lt", 0, updates[_SURVIVAL]))
        updates |= {x: where(moving, self.step.end[x], x) for x in self.model.x}
        return updates | self._charged(moving, DT)

    def events(self) -> list[tuple[Expr, Updates]]:
        events: list[tuple[Expr, Updates]] = []
        if self.going:
            stopping, exit = apply("lt", 0, _STOPPING), self.going.exit()
            updates = {x: where(stopping, exit[x], x) for x in self.model.x}
            updates[_STOP_TIME] = where(stopping, exit[self.time], _STOP_TIME)
            elapsed = exit[self.time] - self.time
            events.append(
                (stopping, updates | self._charged(apply("and", stopping, apply("lt", 0, elapsed)), elapsed))
            )
        for time, charges in self.waypoints.items():
            updates = {account: account + where(self.live, c, ZERO) for account, c in charges.items()}
            events.append((apply("eq", END, time), updates))
        return events

    def totals(self) -> list[Expr]:
        return [account + self._final(term.terminal) for account, term in self.accounts.items()]

    def action(self) -> Expr:
        """Infinite for a path that broke a requirement, and NaN for one that left the numbers."""
        penalty = _PENALTY + self._final(self.required.terminal)
        penalty -= apply("log", _SURVIVAL) if self.walls else ZERO
        finite = combine("and", [reduce_all("all", apply("lt", apply("abs", x), INF)) for x in self.model.x])
        action = apply("add", *self.totals()) / TEMPERATURE + penalty
        broken = apply("eq", penalty, INF)
        if self.walls:
            last = apply("and", self.live, apply("not", self.allowed_at_end))
            broken = combine("or", [broken, last, apply("le", _SURVIVAL, 0)])
        return where(finite, where(broken, INF, action), NAN)

    def _charged(self, condition: Expr, duration: Expr) -> dict[Expr, Expr]:
        running = {
            account: term.running for account, term in self.accounts.items() if term.running is not ZERO
        }
        return {
            account: where(condition, account + rate * duration, account) for account, rate in running.items()
        }

    def _final(self, charge: Expr) -> Expr:
        charge = substitute(charge, {self.time: _STOP_TIME if self.going else self.model.time.end})
        return where(self.live, ZERO, charge) if self.model.endless else charge

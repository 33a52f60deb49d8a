"""What a path keeps track of beside its state: its costs, its walls, and whether it has stopped."""

from collections.abc import Sequence
from dataclasses import replace

from ocdsl.derive.structure import Unfit
from ocdsl.methods.sampling.process import DT, END, LUCK, TEMPERATURE, Updates
from ocdsl.methods.sampling.requirements import Requirements
from ocdsl.methods.sampling.walls import Region, Step, averaged, infinite, inside_bounds, negated
from ocdsl.model.arrays import broadcast, reduce_all
from ocdsl.model.conditions import relaxed
from ocdsl.model.expr import Expr
from ocdsl.model.functionals import Cost, Lifted, lift, split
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
from ocdsl.model.model import Constraint

_LIVE, _SURVIVAL, _PENALTY, _PATIENCE, _STOPPING, _STOP_TIME = (
    symbol(f"path {name}", "auxiliary")
    for name in ("live", "survival", "penalty", "patience", "stop", "time")
)
_NOTHING = split(ZERO)


class Ledger:
    """One path's bookkeeping. A register is there only if the problem needs it.

    `whole` are those of the model's constraints that are to be tested at the end, on the path's functionals.
    A `lasting` path stays live after it has broken a wall.
    """

    def __init__(
        self,
        step: Step,
        terms: Sequence[Cost],
        slack: float = 0,
        whole: Sequence[Constraint] = (),
        lasting: bool = False,
    ) -> None:
        model = self.model = step.model
        self.step, self.time, self._lasting = step, model.time.symbol, lasting
        required = self.required = Requirements(model, whole)
        for constraint in (c for c in model.constraints if not c.once and c.condition.whole):
            raise Unfit(constraint.span, "a constraint compares the path with its own past or future")
        self._terms = [symbol(f"term {k}", "auxiliary") for k in range(len(terms))]
        tests = combine("and", [ONE, *(constraint.condition for constraint in whole)])
        (self._whole, *self._rests), lifted = lift([tests, *(term.rest for term in terms)])
        self._lifted = [f.symbol for f in lifted]
        penalty = replace(
            _NOTHING, initial=required.initial, terminal=required.terminal, waypoints=required.waypoints
        )
        self.accounts = {f.symbol: self._account(f, lifted) for f in lifted}
        self.accounts |= dict(zip(self._terms, terms, strict=True)) | {_PENALTY: penalty}
        self._enclose(terms, slack)
        self.waypoints: dict[Expr, dict[Expr, Expr]] = {}
        for account, term in self.accounts.items():
            for time, charge in term.waypoints.items():
                self.waypoints.setdefault(time, {})[account] = substitute(charge, {self.time: time})

    def _account(self, f: Lifted, lifted: Sequence[Lifted]) -> Cost:
        if f.op != "final" and any(g.symbol in f.body.symbols and g.op != "initial" for g in lifted):
            raise Unfit((self.model.objective or self.model.time).span, "one functional holds another")
        if f.time is not None:
            return replace(_NOTHING, waypoints={f.time: f.body})
        if f.op == "initial":
            return replace(_NOTHING, initial=f.body)
        return replace(_NOTHING, terminal=f.body) if f.op == "final" else replace(_NOTHING, running=f.body)

    def _enclose(self, terms: Sequence[Cost], slack: float) -> None:
        model, discrete = self.model, self.model.time.discrete
        tests = [constraint.condition for constraint in model.constraints if not constraint.once]
        tests += [inside_bounds(model, state) for state in model.states]
        # Noise keeps a state from riding a wall, and slack would bend a flat one.
        ridden = discrete or not self.step.normals
        tests = [relaxed(t, slack) if slack and (ridden or t.mentions("control")) else t for t in tests]
        costs = [negated(infinite(model, term.running)) for term in terms]
        # What holds a control, like a step's cost in discrete time, is tested only as a step is taken.
        acts = [test for test in tests + costs if test.mentions("control", "noise")] + (
            costs if discrete else []
        )
        self._allowed = combine("and", [ONE, *(test for test in tests + costs if test not in acts)])
        self._acting = combine("and", [ONE, *acts])
        # Steps see a wall in their middle, which misses one that stands only at the very end.
        self.allowed_at_end = substitute(self._allowed, {self.time: model.time.end})
        if (self.allowed_at_end is self._allowed and not discrete) or model.endless:
            self.allowed_at_end = ONE
        self.walls = None if self._allowed is ONE or discrete else Region(self.step, self._allowed)
        self.going = Region(self.step, negated(model.stop.condition)) if model.stop and not discrete else None
        self.mortal = self._allowed is not ONE or self._acting is not ONE
        self.live = apply(
            "lt", 0, _LIVE if model.stop else _SURVIVAL if self.mortal and not self._lasting else ONE
        )
        # Whether the bias of some wall may be of order √dt.
        self.rough = any(region.rough for region in (self.walls, self.going) if region)

    def start(self) -> Updates:
        t0 = self.model.time.start
        start = {a: broadcast(term.initial, a.shape) for a, term in self.accounts.items() if _is_kept(term)}
        for time, charges in self.waypoints.items():
            start |= {
                a: start[a] + where(apply("eq", time, t0), charge, ZERO) for a, charge in charges.items()
            }
        known = {a: start[a] for a in self._lifted if a in start}
        start = {account: substitute(value, known) for account, value in start.items()}
        if self.mortal:
            start[_SURVIVAL] = ONE
        if self.model.stop:
            start |= {_LIVE: ONE, _STOP_TIME: self.model.time.end}
        if self.going:
            start |= {_PATIENCE: 1 / LUCK, _STOPPING: ZERO}
        return start

    def updates(self) -> Updates:
        updates, moving, stays = {}, self.live, ONE
        if self.going:
            # The path stops when its chance of having gone on falls below its luck.
            stays = self.going.survival
            updates[_PATIENCE] = _PATIENCE * stays
            moving = apply("and", self.live, apply("le", 1, updates[_PATIENCE]))
            updates[_STOPPING] = apply("and", self.live, apply("not", moving))
        elif self.model.stop:
            moving = apply("and", self.live, apply("not", self.model.stop.condition))
            updates[_STOP_TIME] = where(
                apply("and", self.live, self.model.stop.condition), self.time, _STOP_TIME
            )
        if self.mortal:
            # A wall that is also where the process stops must not count a second time.
            survives = apply("min", self.walls.survival / stays, ONE) if self.walls else ONE
            updates[_SURVIVAL] = where(moving, where(self._acting, _SURVIVAL * survives, ZERO), _SURVIVAL)
            if self.model.time.discrete:
                updates[_SURVIVAL] = where(
                    self.live, where(self._allowed, updates[_SURVIVAL], ZERO), _SURVIVAL
                )
        if self.model.stop:
            survival = ONE if self._lasting else updates.get(_SURVIVAL, ONE)
            updates[_LIVE] = apply("and", moving, apply("lt", 0, survival))
        updates |= {x: where(moving, self.step.end[x], x) for x in self.model.x}
        return updates | self._charged(moving, ONE if self.model.time.discrete else DT)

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
        closed = self._closed()
        return [
            closed[a] + substitute(rest, closed) for a, rest in zip(self._terms, self._rests, strict=True)
        ]

    def penalty(self) -> Expr:
        """Minus the logarithm of the path's chance of having met the requirements."""
        closed = self._closed()
        penalty = closed[_PENALTY] - (apply("log", _SURVIVAL) if self.walls else ZERO)
        broken = [apply("not", substitute(self._whole, closed))]
        if self.mortal:
            broken += [apply("and", self.live, apply("not", self.allowed_at_end)), apply("le", _SURVIVAL, 0)]
        return where(combine("or", broken), INF, penalty)

    def so_far(self) -> Expr:
        """The action of a path that goes on."""
        costs = apply("add", ZERO, *(a for a in self._terms if _is_kept(self.accounts[a])))
        penalty = _PENALTY if _is_kept(self.accounts[_PENALTY]) else ZERO
        return costs / TEMPERATURE + penalty - (apply("log", _SURVIVAL) if self.mortal else ZERO)

    def finite(self) -> Expr:
        return combine(
            "and", [ONE, *(reduce_all("all", apply("lt", apply("abs", x), INF)) for x in self.model.x)]
        )

    def action(self) -> Expr:
        """Infinite for a path that broke a requirement, and NaN for one that left the numbers."""
        penalty = self.penalty()
        action = apply("add", ZERO, *self.totals()) / TEMPERATURE + penalty
        return where(self.finite(), where(apply("eq", penalty, INF), INF, action), NAN)

    def _closed(self) -> dict[Expr, Expr]:
        """Each account at the end of the path."""
        closed: dict[Expr, Expr] = {}
        for account, term in self.accounts.items():
            final = broadcast(substitute(self._final(term.terminal), closed), account.shape)
            closed[account] = account + final if _is_kept(term) else final
        return closed

    def _charged(self, condition: Expr, duration: Expr) -> dict[Expr, Expr]:
        running = {
            account: term.running for account, term in self.accounts.items() if term.running is not ZERO
        }
        return {
            account: where(condition, account + averaged(rate, self.step.stages) * duration, account)
            for account, rate in running.items()
        }

    def _final(self, charge: Expr) -> Expr:
        charge = substitute(charge, {self.time: _STOP_TIME if self.model.stop else self.model.time.end})
        return where(self.live, ZERO, charge) if self.model.endless else charge


def _is_kept(term: Cost) -> bool:
    return term.running is not ZERO or term.initial is not ZERO or bool(term.waypoints)

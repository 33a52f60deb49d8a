"""Independent parts: joints or agents that are coupled only by what is asked of them at the end."""

import bisect
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from ocdsl.derive.parts.extraction import Kind, Shared, kinds
from ocdsl.derive.parts.statements import Family, ending, families
from ocdsl.derive.parts.summands import moving
from ocdsl.derive.parts.tracing import BUDGET, Ints, TooLarge, Tracer, components
from ocdsl.derive.structure import Feature, Unfit, admit
from ocdsl.model.expr import Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import ZERO, apply, reduce
from ocdsl.model.model import Constraint, Model
from ocdsl.model.rewrites import minimizing

__all__ = ["Kind", "Part", "Parts", "independent_parts"]

_SHARED_BY_ALL = (
    *(Feature.UNKNOWN, Feature.OBSERVATIONS, Feature.VARIABLE, Feature.FINITE_VARIABLE, Feature.PHASES),
    *(Feature.STOP, Feature.AVERAGE, Feature.VARIANCE, Feature.RISK, Feature.NOT_ADDITIVE),
)


@dataclass(frozen=True, eq=False)
class Part:
    """Ascending positions in the flat vectors. They are in the order of the part's own model too."""

    states: Ints
    controls: Ints
    noises: Ints


@dataclass(frozen=True, eq=False)
class Parts:
    """In the order of their first states."""

    whole: Model  # minimising
    state_owner: Ints  # the part of each flat element
    control_owner: Ints
    noise_owner: Ints  # -1 for one that moves nothing
    common: Expr  # the terms before the end that hold only params and time, functionals and all
    endings: tuple[Constraint, ...]  # the conditions on the end state, which no part's model has
    _tracer: Tracer = field(repr=False)
    _shared: tuple[Shared, ...] = field(repr=False)

    def __len__(self) -> int:
        return int(self.state_owner.max()) + 1

    def __getitem__(self, number: int) -> Part:
        return self.each[number]

    @cached_property
    def each(self) -> list[Part]:
        def cut(owner: Ints) -> list[Ints]:
            order = np.argsort(owner, kind="stable")
            return np.split(order, np.searchsorted(owner[order], np.arange(len(self))))[1:]

        return list(map(Part, cut(self.state_owner), cut(self.control_owner), cut(self.noise_owner)))

    @cached_property
    def kinds(self) -> list[Kind]:
        """The objective is the sum of the parts' objectives, `common`, the end cost and a constant."""
        owner = np.concatenate([self.state_owner, self.control_owner, self.noise_owner])
        return kinds(self._tracer, owner, self._shared)

    def model(self, number: int) -> Model:
        """One part alone, with no end cost."""
        kind = next(kind for kind in self.kinds if number in kind.members)
        return kind.of(int(np.searchsorted(kind.members, number)))

    def positions(self, kind: Kind) -> Part:
        """Of all the members, one row each."""
        members = [self[int(number)] for number in kind.members]
        return Part(
            *(np.stack([getattr(m, name) for m in members]) for name in ("states", "controls", "noises"))
        )


@lru_cache(maxsize=8)
def independent_parts(model: Model) -> Parts:
    """Two or more. Raises Unfit at the statement that leaves only one."""
    if (plain := minimizing(model)) is not model:
        return independent_parts(plain)
    states, controls = size(model.x), size(model.u)
    if states < 2:
        raise Unfit((model.states[0] if model.states else model.time).span, "there are fewer than two states")
    admit(model, *(feature for feature in Feature if feature not in _SHARED_BY_ALL))
    tracer = Tracer(model)
    traced: list[tuple[Family, Ints, Ints]] = []
    for family in families(model):
        try:
            traced.append((family, *tracer.trace(family.over, family.scalar)))
        except TooLarge:
            raise Unfit(
                family.span, f"{family.what} has more than {BUDGET:,} terms to look through"
            ) from None

    def joined(count: int) -> Ints:
        return components(tracer.size, np.concatenate([pairs for _, _, pairs in traced[:count]], axis=1))

    label = joined(len(traced))
    if not label[:states].any():
        last = bisect.bisect(range(1, len(traced)), False, key=lambda k: not joined(k)[:states].any())
        raise Unfit(traced[last][0].span, f"{traced[last][0].what} ties the states together before the end")
    # What is tied to no state goes with the first part, unless it is a noise that is used nowhere.
    used = np.concatenate([label[first[first >= 0]] for _, first, _ in traced])
    needed = (label < states + controls) | np.isin(label, used)
    owner = np.where(label < states, np.searchsorted(np.unique(label[:states]), label), needed - 1)
    shared, common = [], ZERO
    for family, first, _ in traced:
        if isinstance(family.source, tuple) and not moving(family.scalar) and not family.chosen:
            op, time = family.source
            common += apply(op, *([time] if time else []), reduce("sum", family.over, family.scalar))
        elif family.source:
            shared.append(Shared(family, _owners(tracer, family, first, owner)))
    endings = tuple(filter(ending, model.constraints))
    by_state, by_control, by_noise = np.split(owner, [states, states + controls])
    return Parts(model, by_state, by_control, by_noise, common, endings, tracer, tuple(shared))


def _owners(tracer: Tracer, family: Family, first: Ints, owner: Ints) -> Ints:
    """A term that depends on no element goes with the first part, unless it says nothing."""
    rows, count = tracer.instances(family.over)
    scalar = family.scalar
    if isinstance(family.source, Constraint) and scalar.op == "where" and scalar.args[0].constant:
        scalar = scalar.args[0]
    return np.where(first >= 0, owner[first], tracer.alive(scalar, rows, count) - 1)

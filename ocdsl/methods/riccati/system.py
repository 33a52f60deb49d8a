"""From a Model's expressions to the matrices of a `Stage`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from ocdsl.derive.linear_quadratic import averaged
from ocdsl.derive.noise_moments import mean_and_sd
from ocdsl.derive.structure import risk
from ocdsl.methods.riccati.frame import Frame
from ocdsl.methods.riccati.stage import Noise, NoMinimum, Stage, symmetric
from ocdsl.model.calculus import derivative
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.flat import Jacobian, element_name, flatten, size, unflatten
from ocdsl.model.functionals import discounted
from ocdsl.model.graph import ZERO, get, stack, substitute
from ocdsl.model.model import Distribution, Model, State
from ocdsl.results.solution import SolveError

MOST_NOISE_TERMS = 5000
_Times = Array | float


class _Coefficients:
    """Arrays read off some expressions, afresh only if those depend on time."""

    def __init__(self, system: "System", exprs: Iterable[Expr], read: Callable[[Evaluator], Array]) -> None:
        self.exprs = [e for e in exprs if system.model.time.symbol in e.symbols]
        self._system, self._read = system, read

    @cached_property
    def _constant(self) -> Array:
        return self._read(self._system.at(self._system.start))

    def __call__(self, at: Callable[[], Evaluator]) -> Array:
        return self._read(at()) if self.exprs else self._constant


class _Affine:
    """Affine expressions as a matrix that acts on y."""

    def __init__(self, system: "System", exprs: Sequence[Expr]) -> None:
        jacobian = Jacobian(exprs, [*system.model.x, *system.model.u])
        self._states = system.states
        self._slopes = _Coefficients(system, [block for *_, block in jacobian.blocks], jacobian)
        self._offsets = _Coefficients(system, exprs, lambda at: flatten(at, exprs))

    def __call__(self, at: Callable[[], Evaluator]) -> Array:
        return _with_column(self._slopes(at), self._states, self._offsets(at))


class _Quadratic:
    """A quadratic expression as a symmetric form in y."""

    def __init__(self, system: "System", expr: Expr) -> None:
        self._states = system.states
        self._gradient = _Affine(system, gradient(expr, [*system.model.x, *system.model.u]))
        self._value = _Coefficients(system, [expr], lambda at: at(expr))

    def __call__(self, at: Callable[[], Evaluator]) -> Array:
        half, n = self._gradient(at) / 2, self._states
        row = _with_column(half[..., None, :, n], n, self._value(at)[..., None])[..., 0, :]
        return symmetric(_with_column(half.mT, n, row))


class System:
    """The states are measured from `centre`, near which a value is most accurate, and in a frame if given."""

    def __init__(self, model: Model, centre: Array | None = None, frame: Frame | None = None) -> None:
        self.model, self.frame, self.risk = model, frame, risk(model)
        self.problem = averaged(self.risk.model if self.risk else model)
        self.discrete = model.time.discrete
        self.states, self.controls = size(model.x), size(model.u)
        self.centre = np.zeros(self.states) if centre is None else centre
        self.start, self.end = float(model.value(model.time.start)), float(model.value(model.time.end))
        terms = self.problem.terms
        self.average = any(term.average is not ZERO for term in terms)
        self.rate, self.running = _discount(model, [term.running + term.average for term in terms])
        self.constants = np.array([model.value(term.constant) for term in terms])
        sources = self.problem.sources
        self._used = [w for w in sources if any(w in e.symbols for e in self.problem.deviations)]
        self.coefficients = [*self.problem.rates, *self.problem.deviations, *self.running]
        self.coefficients += [sources[w] for w in self._used]
        self.random = bool(self._used) or any(isinstance(s.start, Distribution) for s in model.states)
        self.varying = any(model.time.symbol in e.symbols for e in self.coefficients)
        self.theta = self.risk.theta if self.risk and self.random else 0.0
        self.varying |= bool(self.theta and self.rate)  # a discount makes later risks weigh less

    @cached_property
    def _origin(self) -> dict[Expr, Array]:
        silent = [*self.model.u, *self.model.w, *self.problem.sources]
        return unflatten(self.model.x, self.centre) | {s: np.zeros(s.shape) for s in silent}

    def at(self, times: _Times, values: dict[Expr, Array] | None = None) -> Evaluator:
        return self.model.at({**self._origin, self.model.time.symbol: times, **(values or {})})

    def stage(self, times: _Times) -> tuple[Stage, list[Array]]:
        """With the running cost of each term. The costs are in the money of their own times."""
        return self._stage(times) if self.varying else self._constant_stage

    @cached_property
    def _constant_stage(self) -> tuple[Stage, list[Array]]:
        return self._stage(self.start)

    @cached_property
    def _readers(self) -> tuple[_Affine, list[_Quadratic], Jacobian]:
        costs = [_Quadratic(self, expr) for expr in self.running]
        return _Affine(self, self.problem.rates), costs, Jacobian(self.problem.deviations, self._used)

    def _stage(self, times: _Times) -> tuple[Stage, list[Array]]:
        at = lru_cache(lambda: self.at(times))
        rates, costs, _ = self._readers
        last = np.eye(1, self.states + 1 + self.controls, self.states)[0] * self.discrete
        moves = rates(at) - np.outer(self.centre, last)  # the next state too is measured from the centre
        dynamics = _with_column(self._mapped(moves).mT, self.states, last).mT
        terms = [cost(at) for cost in costs]
        noise = self._constant_noise or self._noise(times)
        if self.theta:
            ages = np.asarray(times)[..., None, None] - self.start
            noise = replace(noise, risk=self.theta * np.exp(-self.rate * ages))
        stage = Stage(self.discrete, dynamics, self._formed(sum(terms[1:], terms[0])), noise)
        _check_finite("dynamics", times, dynamics, noise.covariance, noise.slopes, noise.correlation)
        _check_finite("cost", times, stage.cost)
        return stage, list(map(self._formed, terms))

    def _mapped(self, matrix: Array) -> Array:
        return self.frame.map(matrix) if self.frame else matrix

    def _formed(self, form: Array) -> Array:
        return self.frame.form(form) if self.frame else form

    @cached_property
    def _constant_noise(self) -> Noise | None:
        exprs = [*self.problem.deviations, *(self.problem.sources[w] for w in self._used)]
        return None if any(self.model.time.symbol in e.symbols for e in exprs) else self._noise(self.start)

    @cached_property
    def _multiplying(self) -> tuple[Array, Jacobian]:
        """The sources' entries that may multiply a state or a control, and the derivative that says how."""
        blocks = self._readers[2].blocks
        found = np.zeros(size(self._used), dtype=bool)
        for _, columns, block in blocks:
            found[columns] |= block.mentions("state", "control")
        deviations = self.problem.deviations if found.any() else ()
        return found, Jacobian(deviations, [*self.model.x, *self.model.u])

    def _noise(self, times: _Times) -> Noise:
        at, n = self.at(times), self.states
        (multiplying, jacobian), offsets = self._multiplying, self._readers[2](at)
        covariance = self._source_covariance(at)
        terms: list[tuple[int, int, Array]] = []
        for j in np.flatnonzero(multiplying):
            alone = unflatten(self._used, np.arange(len(multiplying)) == j)
            slopes = self._mapped(_with_column(jacobian(self.at(times, alone)), n, offsets[..., j]))
            moved = np.flatnonzero(slopes.reshape(-1, *slopes.shape[-2:]).any(axis=(0, 2)))
            terms += [(int(i), int(j), slopes[..., i, :].copy()) for i in moved]
            if len(terms) > MOST_NOISE_TERMS:
                message = (
                    f"more than {MOST_NOISE_TERMS} pairs of a state and a noise that multiplies the path"
                )
                raise SolveError("too large", message)
        additive = np.zeros((*at.batch, n + 1, len(multiplying)))
        additive[..., :n, :] = np.where(multiplying, 0, offsets)
        additive = self.frame.inward @ additive if self.frame else additive
        rows, sources = (np.array([term[k] for term in terms], dtype=int) for k in (0, 1))
        none = np.zeros((0, n + 1 + self.controls))
        return Noise(
            additive @ covariance @ additive.mT,
            np.eye(n + 1)[rows],
            np.stack([term[2] for term in terms], axis=-2) if terms else none,
            covariance[..., sources[:, None], sources],
        )

    def _source_covariance(self, at: Evaluator) -> Array:
        count, first = size(self._used), 0
        covariance = np.zeros((*at.batch, count, count))
        for w in self._used:
            law, own = self.problem.sources[w], np.arange(first, first + w.size)
            if len(law.shape) > len(w.shape):
                covariance[..., own[:, None], own] = at(law)
            else:
                covariance[..., own, own] = flatten(at, [law])
            first += w.size
        return covariance

    @cached_property
    def instants(self) -> dict[float, dict[int, Array]]:
        """The costs of single times, by time and by term, in the money of the start."""
        found: dict[float, dict[int, Expr]] = {}
        for k, term in enumerate(self.problem.terms):
            costs = [(self.start, term.initial), (self.end, term.terminal)]
            costs += [(float(self.model.value(time)), cost) for time, cost in term.waypoints.items()]
            for time, cost in costs:
                if cost is not ZERO and np.isfinite(time):
                    time = next((t for t in (self.start, self.end, *found) if _same(t, time)), time)
                    found.setdefault(time, {})[k] = found.get(time, {}).get(k, ZERO) + cost
        return {time: {k: self._form(time, e) for k, e in costs.items()} for time, costs in found.items()}

    def _form(self, time: float, cost: Expr) -> Array:
        form = _Quadratic(self, cost)(lambda: self.at(time))
        _check_finite("cost", time, form)
        return self._formed(form)

    def instant(self, time: float) -> Array:
        """All the terms' costs of this time alone, in its money."""
        total = sum(self.instants.get(time, {}).values(), np.zeros((self.states + 1 + self.controls,) * 2))
        half = np.exp(self.rate * (time - self.start) / 2)
        result: Array = np.where(total == 0, 0, total * half * half)
        _check_finite("cost, once the discount is taken off,", time, result)
        return result

    @cached_property
    def initial(self) -> tuple[Array, Array]:
        """The mean and the covariance of z at the start."""
        moments = [_start(state) for state in self.model.states]
        mean, sd = (flatten(self.at(self.start), [pair[k] for pair in moments]) for k in (0, 1))
        mean, root = np.append(mean - self.centre, 1), np.diag(np.append(sd, 0))
        if self.frame:
            mean, root = self.frame.inward @ mean, self.frame.inward @ root
        return mean, root @ root.T

    @cached_property
    def money(self) -> float:
        """The discount as it is written, at the start: 1, unless it counts from before then."""
        t, at = self.model.time.symbol, self.at(self.start)
        costs = [term.running for term in self.problem.terms]
        decays = [e for e in postorder(*costs) if e.op in ("exp", "pow") and t in e.args[-1].symbols]
        from_start = any(not e.free and np.isclose(at(e), 1, 1e-12, 0) for e in decays)
        return 1.0 if from_start else float(np.exp(-self.rate * self.start))

    def breakdown(self, when: str) -> SolveError:
        when += " or later" * self.model.endless  # it was found on a horizon that ends
        if self.theta < 0:
            return SolveError(
                "unbounded", f"the objective has no bound: the appetite for risk makes it infinite {when}"
            )
        return SolveError(
            "infinite",
            f"the risk-sensitive cost breaks down {when}: it is infinite whatever the control; "
            "use a smaller risk parameter, less noise or a shorter horizon",
        )

    def no_minimum(self, fault: NoMinimum, when: str) -> SolveError:
        name = element_name(self.model.u, fault.control)
        if fault.concave:
            return SolveError(
                "unbounded", f"the objective has no bound: {when}, ever more of '{name}' improves it"
            )
        if self.discrete:
            return SolveError("unbounded", f"the objective has no bound: {when}, it is linear in '{name}'")
        return SolveError(
            "singular", f"no finite '{name}' is best {when}: it acts, and nothing weighs against it"
        )


system = lru_cache(maxsize=2)(System)


def gradient(expr: Expr, symbols: Sequence[Expr]) -> list[Expr]:
    return [derivative(expr if s in expr.symbols else ZERO, s) for s in symbols]


def _start(state: State) -> tuple[Expr, Expr]:
    """Its mean and sd."""
    assert state.start is not None
    return (
        mean_and_sd(state.start) if isinstance(state.start, Distribution) else (state.start, 0 * state.symbol)
    )


def _discount(model: Model, costs: Sequence[Expr]) -> tuple[float, list[Expr]]:
    """The rate that the costs share, and each with its discount frozen at the start."""
    t, start = model.time.symbol, model.time.start
    found = discounted(model, substitute(stack(costs, (len(costs),)), {t: t + start}))
    if found is None or not np.isfinite(rate := float(model.value(found[0]))):
        return 0.0, list(costs)
    return rate, [substitute(get(found[1], k + 1), {t: t - start}) for k in range(len(costs))]


def _with_column(matrix: Array, position: int, column: Array) -> Array:
    batch = np.broadcast_shapes(matrix.shape[:-2], column.shape[:-1])
    result = np.empty((*batch, matrix.shape[-2], matrix.shape[-1] + 1))
    result[..., :position], result[..., position + 1 :] = matrix[..., :position], matrix[..., position:]
    result[..., position] = column
    return result


def _same(a: float, b: float) -> bool:
    return abs(a - b) <= 1e-14 * min(abs(a), abs(b))


def _check_finite(what: str, times: _Times, *matrices: Array) -> None:
    for matrix in matrices:
        if not np.isfinite(matrix).all():
            time = np.ravel(times)[np.argmin(np.isfinite(matrix).all(axis=(-2, -1)))]
            raise SolveError("undefined", f"a coefficient of the {what} is not finite at t = {time:.6g}")

"""All the agents: each one's weight and control for each target, and the choice among the targets."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ocdsl.derive.parts.targets import agents
from ocdsl.derive.structure import cost
from ocdsl.methods.agents.coordination import Options
from ocdsl.methods.agents.coordination.linear import LinearAgents
from ocdsl.methods.agents.coordination.motion import Paths, Weights
from ocdsl.methods.agents.coordination.scope import fit
from ocdsl.methods.agents.inference import Beliefs, Inference
from ocdsl.methods.method import Run
from ocdsl.model.expr import Array
from ocdsl.model.flat import size, unflatten
from ocdsl.model.functionals import split
from ocdsl.model.graph import ZERO
from ocdsl.model.model import Model
from ocdsl.results.solution import SolveError

if TYPE_CHECKING:
    from ocdsl.methods.agents.coordination.nonlinear import NonlinearAgents

_PANELS = 512  # for a running cost of the time alone


@dataclass(frozen=True)
class Choice:
    """Its weights are by agent and target, and their controls by flat element and target."""

    weights: Weights
    beliefs: Beliefs
    control: Array


class Fleet:
    """With no samples, nonlinear agents are weighed by Laplace's method."""

    def __init__(self, model: Model, options: Options, samples: int, run: Run, **effort: Any) -> None:
        self.model, self.agents = model, agents(model)
        self.inference = Inference(self.agents.graph, self.agents.temperature, options.inference, **effort)
        self.teams: list[LinearAgents | NonlinearAgents] = []
        for motion in fit(model):
            if motion.linear:
                self.teams.append(LinearAgents(motion, model, options.steps))
            else:
                from ocdsl.methods.agents.coordination import nonlinear

                self.teams.append(nonlinear.NonlinearAgents(motion, options.steps, samples, run))
        self.linear = all(isinstance(team, LinearAgents) for team in self.teams)
        self._places = [self.agents.parts.positions(team.kind) for team in self.agents.teams]

    def reset(self) -> None:
        self.inference.reset()
        for team in self.teams:
            if not isinstance(team, LinearAgents):
                team.reset()

    def weights(self, x: Array, start: float, end: float, halvings: int = 0) -> Weights:
        """With the number of time steps halved so many times."""
        count, width = self.agents.graph.valid.shape
        log, log_error = np.full((count, width), -np.inf), np.zeros((count, width))
        control, control_error = np.zeros((2, size(self.model.u), width))
        for team, places in zip(self.teams, self._places, strict=True):
            own = team.weights(x[places.states], start, end, halvings)
            members, listed = team.motion.team.kind.members, slice(own.log.shape[1])
            log[members, listed], control[places.controls, listed] = own.log, own.control.mT
            if own.log_error is not None and own.control_error is not None:
                log_error[members, listed] = own.log_error
                control_error[places.controls, listed] = own.control_error.mT
        if np.isnan(log).any() or not np.isfinite(control).all():
            raise SolveError("not converged", "an agent's weight or control is not a number")
        return Weights(log, control, log_error, control_error)

    def choice(self, weights: Weights, tol: float, iterations: int) -> Choice:
        beliefs = self.inference(weights.log, tol, iterations)
        if beliefs.log_z == -np.inf:
            raise SolveError("infeasible", "no choice of targets that the agents can reach is allowed")
        return Choice(weights, beliefs, (self.shares(beliefs) * weights.control).sum(axis=1))

    def shares(self, beliefs: Beliefs) -> Array:
        """By flat control and target."""
        return beliefs.marginals[self.agents.parts.control_owner]

    def value(self, beliefs: Beliefs, start: float, end: float, panels: int = _PANELS) -> float:
        """The cost to go."""
        running, total = split(self.agents.parts.common).running, 0.0
        if running is not ZERO:
            nodes, shares = np.polynomial.legendre.leggauss(4)
            t = start + (end - start) / panels * (np.arange(panels)[:, None] + (nodes + 1) / 2)
            rates = self.model.at({self.model.time.symbol: t.ravel()})(running).reshape(t.shape)
            total = float((rates @ shares).mean()) * (end - start) / 2
        return total - self.agents.temperature * beliefs.log_z

    def sunk(self, x: Array, start: float) -> float:
        """What the objective has beside the cost to go."""
        parts = cost(self.model)
        at = self.model.at({self.model.time.symbol: start, **unflatten(self.model.x, x)})
        return float(at(parts.initial + parts.constant))

    def paths(self, x: Array, start: float, end: float, beliefs: Beliefs) -> Paths:
        """Flat, by time."""
        found = []
        for team, places in zip(self.teams, self._places, strict=True):
            own = team.motion.team
            shares = beliefs.marginals[own.kind.members, : own.allowed.shape[1]]
            found.append(team.paths(x[places.states], start, end, shares))
        t = max((paths.t for paths in found), key=len)
        (mean, sd), control = np.empty((2, len(t), len(x))), np.empty((len(t), size(self.model.u)))
        for paths, places in zip(found, self._places, strict=True):
            place = np.interp(t, paths.t, np.arange(len(paths.t)))
            left = place.astype(int).clip(max=len(paths.t) - 2)
            share = (place - left)[:, None, None]
            mean[:, places.states], sd[:, places.states], control[:, places.controls] = (
                v[left] + share * (v[left + 1] - v[left]) for v in (paths.mean, paths.sd, paths.control)
            )
        return Paths(t, mean, sd, control)

    def diagnostics(self, beliefs: Beliefs) -> dict[str, Any]:
        return {
            "lambda": self.agents.temperature,
            "agents": len(self.agents.parts),
            "inference": self.inference.kind,
            "converged": beliefs.converged,
            "iterations": beliefs.iterations,
            "marginals": beliefs.marginals,
        }

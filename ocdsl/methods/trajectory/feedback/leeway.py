"""A plant overshoots a limit on its states that the plan only touched. The next plan gets time to return."""

from typing import NamedTuple

import numpy as np

from ocdsl.methods.trajectory.transcription import Transcription
from ocdsl.model.expr import Array


class Leeway(NamedTuple):
    """A limit gives way by as much as the start breaks it, and more; this fades to nothing."""

    more: float  # relative to the limit's scale
    lasting: float  # as a part of the horizon


LEEWAYS = (Leeway(0, 0.2), Leeway(1e-3, 1), Leeway(2e-2, 1))  # tried in turn


def loosen(transcription: Transcription, leeway: Leeway) -> float | None:
    """The most that a limit on the states now gives way, relative to its scale. None if there are none."""
    problem, path, scales = transcription.problem, transcription.start, transcription.scales
    lower, upper, units = problem.lower[problem.x], problem.upper[problem.x], scales.z[problem.x]
    limiting = ~problem.mixed & ~problem.path_rows.equal
    if not (limiting.any() or np.isfinite([lower, upper]).any()):
        return None

    def fading(times: Array) -> Array:
        along = (times - path.times[0]) / (leeway.lasting * path.duration)
        return np.asarray(np.cos(np.pi / 2 * np.minimum(along, 1)) ** 2 * (along < 1))

    unknowns, rows = transcription.program.unknowns, transcription.program.rows
    beyond = np.maximum(0, [lower - problem.start, problem.start - upper]) / units
    below, above = (beyond + leeway.more) * np.isfinite([lower, upper]) * (lower < upper)
    share = fading(path.time(path.mesh.point_positions[1:]))[:, None] * units
    unknowns.lower[transcription.x[1:]] -= share * below
    unknowns.upper[transcription.x[1:]] += share * above

    first = np.zeros(1, np.intp)
    values = problem.point(path.inputs(path.x[:1], path.u[:1], first, np.zeros(1)))[0]
    broken = (np.maximum(0, values[problem.nx + problem.nq :]) / scales.path + leeway.more) * limiting
    shares = np.full(len(rows.start), 0.0 if problem.discrete else 1.0)  # for rows at the horizon's edge
    shares[transcription.path_rows] = fading(path.z[np.nonzero(transcription.active)[0], problem.c.stop])
    places, which = np.array(list(transcription.constraint_of_row.items()), np.intp).reshape(-1, 2).T
    rows.upper[places] += shares[places] * (broken * scales.path)[which]
    return float(np.concatenate([below, above, broken]).max())

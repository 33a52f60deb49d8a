"""The iterations. They go at full rate while the cost falls, and then slow down to average out the noise."""

import math
from dataclasses import dataclass, field

import numpy as np

from ocdsl.derive.structure import Feature, features
from ocdsl.methods.sampling.pice.form import Form
from ocdsl.methods.sampling.pice.schedule import Schedule
from ocdsl.methods.sampling.pice.sums import LADDER, Sums
from ocdsl.methods.sampling.pice.trials import Trials
from ocdsl.methods.sampling.pice.updates import Curvature
from ocdsl.methods.sampling.samplers import starts
from ocdsl.model.expr import Array

_STARTS = 16  # in a batch, if they are random
_SLOWING, _MOST_EXTENSION, _WORK = 0.5, 20, 1e12


@dataclass(frozen=True)
class Pace:
    iterations: int
    samples: int
    rate: float
    momentum: float = 0
    trust: float = 1  # the most that an update may move the law of the paths, as a divergence
    turn: float = 0.007  # and the arguments of a tanh layer, in root mean square
    least_ess: float = 0.25  # the fraction below which the weights are tempered
    dilution: float = 1  # β is divided by this, and the gradient multiplied


PACES = {
    "basis": Pace(60, 4096, 0.7),
    "table": Pace(300, 1024, 0.5),
    "network": Pace(200, 256, 0.04, momentum=0.7, trust=0.05),
    # With nearly even weights the gradient is that of the mean cost, which a schedule is to minimise.
    "schedule": Pace(200, 1024, 0.5, momentum=0.7, least_ess=0.9, dilution=64),
}
IMITATION = {
    "basis": Pace(12, 1024, 0.7, trust=math.inf, least_ess=0.8),
    "table": Pace(20, 1024, 0.7, trust=math.inf, least_ess=0.8),
    "network": Pace(300, 64, 0.1, momentum=0.7, trust=math.inf, turn=0.03, least_ess=0.8),
}


@dataclass
class Learner:
    form: Form
    weights: list[Array]
    schedule: Schedule | None
    curves: list[tuple[float, ...]] = field(default_factory=list)  # mean action, free action, ESS fraction, β
    batches: int = 0
    gap: float = 0.0  # the action that further learning may still save
    settled: bool = True

    @property
    def ess_fraction(self) -> float:
        """Under the controller, over the last batches."""
        return float(np.median([fraction for _, _, fraction, _ in self.curves[-10:]] or 0))

    def learn(self, trials: Trials, pace: Pace, label: str, *, patient: bool) -> None:
        """If `patient`, it goes on for as long as the cost falls, within a cap."""
        slow = math.ceil(pace.iterations * _SLOWING)
        fast, done = pace.iterations - slow, 0
        most = min(_MOST_EXTENSION * fast, _WORK / (trials.work * pace.samples))
        curvature = Curvature(self.form, float(np.finfo(trials.setting.real).eps))
        tempering = self._batch(trials, pace, curvature, LADDER[-1], curved=True).tempering(pace.least_ess)
        velocity = [np.zeros_like(w) for w in self.weights]
        late: list[list[Array]] = []
        while done < fast + slow:
            trials.setting.run.progress(label, done, fast + slow)
            sums = self._batch(trials, pace, curvature, tempering / pace.dilution, curved=done % 2 == 0)
            ess = float(np.interp(-math.log(tempering), -np.log(LADDER), sums.ess))
            slopes = [pace.dilution * sums[f"slope {n}"] for n in range(len(self.weights))]
            if curvature.means and ess and all(np.isfinite(slope).all() for slope in slopes):
                steps = self._steps(curvature, slopes, ess)
                rate = min(pace.rate, math.sqrt(pace.trust / (_divergence(steps, slopes) or 1)))
                changes = curvature.held([rate * step for step in steps], pace.turn)
                share = min(1, (fast + slow - done) / slow) ** 2
                velocity = [pace.momentum * v + share * c for v, c in zip(velocity, changes, strict=True)]
                self.weights = [w + v for w, v in zip(self.weights, velocity, strict=True)]
                if self.schedule:
                    self.weights = [self.schedule.clipped(self.weights[0])]
                    late += [[slope / tempering for slope in slopes]] * (done >= fast + slow // 2)
            fraction = sums.ess[0] / sums["paths"].sum()
            self.curves.append((sums.mean_action, sums.free_action, fraction, tempering))
            tempering, done = sums.tempering(pace.least_ess), done + 1
            if done == fast and patient:
                self.settled = not self._is_falling(fast // 2)
                fast += fast // 2 if not self.settled and fast < most else 0
        if late and self.schedule:
            slope = self.schedule.free(self.weights[0], np.mean(late, axis=0)[0])
            self.gap = _divergence(self._steps(curvature, [slope], math.inf), [slope])

    def _batch(
        self, trials: Trials, pace: Pace, curvature: Curvature, tempering: float, *, curved: bool
    ) -> Sums:
        model, self.batches = self.form.model, self.batches + 1
        count = max(1, min(_STARTS, pace.samples // 32)) if Feature.RANDOM_START in features(model) else 1
        points = starts(model, trials.setting.run.seed + self.batches, count)
        curved = curved or not self.form.hidden
        sums = trials(
            self.weights,
            points,
            pace.samples,
            self.batches,
            tempering=tempering,
            reach=curvature.reach,
            curved=curved,
        )
        if curved:
            with np.errstate(all="ignore"):
                curvature.add(sums)
        return sums

    def _steps(self, curvature: Curvature, slopes: list[Array], ess: float) -> list[Array]:
        if self.schedule:
            stiffness = curvature.means["inputs 0"] * np.einsum("sjj->sj", curvature.metric)[:, None]
            return [self.schedule.tied(slopes[0]) / self.schedule.tied(stiffness).clip(1e-300)]
        return curvature.steps(slopes, ess)

    def _is_falling(self, count: int) -> bool:
        """Over the last iterations, by more than the noise and by enough to matter."""
        before, after = np.array_split(np.nan_to_num(np.array(self.curves)[-count:, 0], posinf=1e100), 2)
        noise = np.median(abs(np.diff(after))) / math.sqrt(len(after))
        return bool(np.median(before) - np.median(after) > 4 * noise + 0.02)


def _divergence(steps: list[Array], slopes: list[Array]) -> float:
    return abs(sum(float((step * slope).sum()) for step, slope in zip(steps, slopes, strict=True))) / 2

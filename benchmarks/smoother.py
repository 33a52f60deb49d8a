"""`smoother` beside the `particles` package, on 100 observations: `python benchmarks/smoother.py`.

`particles` pins NumPy 1 but runs on 2: `pip install scikit-learn`, then `pip install --no-deps particles`.

Both are held against the forward and backward recursions on a fine grid. Errors fall as the root of the work,
so the last column is the ratio of time × squared error: how much sooner ocdsl reaches the same error.
"""

import time

import numpy as np
import particles
from particles import state_space_models as ssm
from scipy import stats

import ocdsl

LENGTH, SEEDS = 100, range(10)
HEAD = f"param ys = 0\ntime t in 0..{LENGTH - 1}\nparam times = [k for k in 0..{LENGTH - 1}]\n"
MODELS = {
    "stochastic volatility": (
        ssm.StochVol(mu=-1, rho=0.95, sigma=0.3),
        "state x ~ normal(-1, 0.3/sqrt(1 - 0.95^2))\nnoise w ~ normal(0, 0.3)\n"
        "next(x) = -1 + 0.95*(x + 1) + w\nobserve ys ~ normal(0, exp(x/2)) at times",
        np.linspace(-7, 5, 601),
        (ssm.Bootstrap, ssm.GuidedPF),
    ),
    "growth model": (
        ssm.Gordon_etal(),
        "state x ~ normal(0, 2)\nnoise w ~ normal(0, 3.162278)\n"
        "next(x) = x/2 + 25*x/(1 + x^2) + 8*cos(1.2*t) + w\nobserve ys ~ normal(x^2/20, 1) at times",
        np.linspace(-40, 40, 1201),
        (ssm.Bootstrap,),
    ),
}


def exact(model, ys, x):
    """Minus the log evidence, and the posterior means."""
    dx = x[1] - x[0]

    def move(t):
        law = model.PX(t, x[:, None])
        return stats.norm.pdf(x, law.loc, law.scale) * dx

    likelihoods = [np.exp(model.PY(t, None, x).logpdf(y)) for t, y in enumerate(ys)]
    forward, action = [], 0
    for t, likelihood in enumerate(likelihoods):
        forward.append((forward[-1] @ move(t) if t else np.exp(model.PX0().logpdf(x)) * dx) * likelihood)
        action -= np.log(forward[-1].sum())
        forward[-1] /= forward[-1].sum()
    backward, means = np.ones(len(x)), []
    for t in reversed(range(len(ys))):
        means.append(np.average(x, weights=forward[t] * backward))
        backward = move(t) @ (backward * likelihoods[t])
        backward /= backward.max()
    return action, np.array(means[::-1])


def peer(model, ys, kind, count):
    def run(seed):
        np.random.seed(seed)
        smc = particles.SMC(fk=kind(ssm=model, data=ys), N=count, store_history=True)
        smc.run()
        return -smc.logLt, np.mean(smc.hist.backward_sampling_mcmc(count), axis=1)

    return run


def measured(run, truth):
    """Seconds a run, and the root mean square errors of the log evidence and of the means."""
    run(99)
    began = time.perf_counter()
    answers = [run(seed) for seed in SEEDS]
    seconds = (time.perf_counter() - began) / len(SEEDS)
    return seconds, *(np.sqrt(np.mean([(a[k] - truth[k]) ** 2 for a in answers])) for k in (0, 1))


def main():
    print("| Model | Method | Seconds | Error of log evidence | Error of means | ocdsl is sooner by |")
    print("|---|---|---|---|---|---|")
    for name, (model, text, x, kinds) in MODELS.items():
        np.random.seed(0)
        ys = np.ravel(model.simulate(LENGTH)[1])
        problem, truth = ocdsl.parse(HEAD + text, ys=ys), exact(model, ys, x)

        def ours(seed, problem=problem):
            solution = problem.solve(seed=seed)
            return solution.objective, solution["x"]

        own = measured(ours, truth)
        print(f"| {name} | ocdsl | {own[0]:.2f} | {own[1]:.2g} | {own[2]:.2g} | |")
        for kind in kinds:
            other = measured(peer(model, ys, kind, 30_000), truth)
            ratios = " and ".join(
                f"{other[0] * other[k] ** 2 / (own[0] * own[k] ** 2):,.1f}×" for k in (1, 2)
            )
            print(f"| | `{kind.__name__}` | {other[0]:.2f} | {other[1]:.2g} | {other[2]:.2g} | {ratios} |")


if __name__ == "__main__":
    main()

"""Methods that sample paths in generated kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ocdsl.methods.method import Method, Run, option
from ocdsl.methods.sampling.devices import Device, device_option

if TYPE_CHECKING:
    from ocdsl.model.model import Model
    from ocdsl.results.solution import Solution


@dataclass(frozen=True)
class Options:
    tol: float | None = option(
        None, "the error to aim for, relative to the objective; 0.01 if left out", above=0
    )
    samples: int | None = option(None, "how many paths; if left out, as many as tol needs", least=16)
    steps: int | None = option(None, "time steps; if left out, until their bias is below the noise", least=1)
    walk: int | None = option(
        None, "the steps of one long walk, to estimate ψ at all states from", least=1000
    )
    points: int | None = option(None, "with walk, the bins an axis", least=4)
    guide: Literal["auto"] | None = option("auto", "auto, or none for plain uncontrolled paths")
    threads: int | None = option(None, "how many threads; one for each core if left out", least=1)
    precision: Literal["float64", "float32"] = option("float64", "float64 or float32, for the paths")
    device: Device = device_option()  # noqa: RUF009


def _fit(model: Model) -> object:
    from ocdsl.methods.sampling.diffusion import diffusion

    if model.objective and not model.controls:
        from ocdsl.methods.sampling.expectation import fit

        return fit(model)
    return diffusion(model)


def _solve(model: Model, options: Options, run: Run) -> Solution:
    from ocdsl.methods.sampling.path_integral import solve

    return solve(model, options, run)


PATH_INTEGRAL = Method(
    "path_integral",
    "noisy problems whose Bellman equation is linear, or that leave nothing to choose",
    Options,
    _fit,
    _solve,
    random=True,
)


@dataclass(frozen=True)
class LaplaceOptions:
    steps: int | None = option(None, "time steps, at least; 512 if left out", least=1)
    threads: int | None = option(None, "how many threads; one for each core if left out", least=1)


def _fit_laplace(model: Model) -> object:
    from ocdsl.methods.sampling.diffusion import with_routes

    return with_routes(model)


def _solve_laplace(model: Model, options: LaplaceOptions, run: Run) -> Solution:
    from ocdsl.methods.sampling.laplace import solve

    return solve(model, options, run)


LAPLACE = Method(
    "laplace",
    "the same problems at low noise, by their best paths without it",
    LaplaceOptions,
    _fit_laplace,
    _solve_laplace,
    figure="approximation",
)


@dataclass(frozen=True)
class SmootherOptions:
    tol: float | None = option(None, "the error to aim for in the log evidence; see the manual", above=0)
    samples: int | None = option(None, "how many paths; if left out, as many as tol needs", least=16)
    steps: int | None = option(None, "time steps; if left out, until their bias is below the noise", least=1)
    guide: Literal["auto"] | None = option("auto", "auto, or none for paths from the prior")
    resample: bool | None = option(None, "whether to resample particles; if left out, when the guide fails")
    threads: int | None = option(None, "how many threads; one for each core if left out", least=1)
    precision: Literal["float64", "float32"] = option("float64", "float64 or float32, for the paths")


def _fit_smoother(model: Model) -> object:
    from ocdsl.methods.sampling.evidence import posterior

    return posterior(model)


def _solve_smoother(model: Model, options: SmootherOptions, run: Run) -> Solution:
    from ocdsl.methods.sampling.smoother import solve

    return solve(model, options, run)


SMOOTHER = Method(
    "smoother",
    "the law of the paths given what is observed and required",
    SmootherOptions,
    _fit_smoother,
    _solve_smoother,
    random=True,
)

"""The graph's draws and densities, beside SciPy's."""

import numpy as np
import pytest
from scipy import stats

import ocdsl
from ocdsl.methods.sampling.laws import drawn, log_density, normal_cdf, normals_for
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.graph import symbol

LAWS = {
    "normal(1, 2)": stats.norm(1, 2),
    "uniform(1, 3)": stats.uniform(1, 2),
    "bernoulli(0.3)": stats.bernoulli(0.3),
    "binomial(10, 0.8)": stats.binom(10, 0.8),
    "binomial(100*x, 0.3)": stats.binom(100, 0.3),
    "poisson(19)": stats.poisson(19),
    "poisson(2*x)": stats.poisson(2),
    "poisson(500*x)": stats.poisson(500),
    "choice([0, 1, 2], [0.25, 0.5, 0.25])": stats.binom(2, 0.5),
    "beta(0.5, 2)": stats.beta(0.5, 2),
}


def test_the_normal_cdf_holds_far_into_the_tail():
    z, points = symbol("z", "auxiliary"), np.linspace(-30, 6, 1000)
    assert Evaluator({z: points})(normal_cdf(z)) == pytest.approx(stats.norm.cdf(points), rel=1e-9, abs=0)


@pytest.mark.parametrize("law", LAWS)
def test_a_draw_has_its_law(law):
    model = ocdsl.parse(f"time t in 0..1\nstate x = 1\nnoise w[2] ~ {law}\nnext(x) = sum(w)").model
    (noise,), exact = model.noises, LAWS[law]
    z = normals_for(noise.symbol, noise.law)
    normals = np.random.default_rng(0).standard_normal((10_000, *z.shape))
    draws = model.at({z: normals, model.x[0]: 1})(drawn(model, noise.law, z))
    if draws.shape == normals.shape:  # it is the quantile function
        assert np.isclose(draws, exact.ppf(stats.norm.cdf(normals))).mean() > 0.999
    else:
        assert stats.kstest(draws.ravel(), exact.cdf).pvalue > 0.01
    density = model.at({noise.symbol: draws, model.x[0]: 1})(log_density(noise.law, noise.symbol))
    expected = exact.logpmf(draws) if hasattr(exact, "logpmf") else exact.logpdf(draws)
    assert density == pytest.approx(expected.sum(axis=1), abs=1e-8)

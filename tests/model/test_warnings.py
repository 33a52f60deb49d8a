"""Usual models that resemble a mistake get no warning."""

import pytest

import ocdsl

MERTON = """
param rho = 0.1
time t in [0, 2]
state w in {set} = 1
control share in [0, 3], c in [0.01, 3]
noise W
dw = w*((0.05*share - c)*dt + 0.3*share*dW)
maximize integral(exp(-rho*t)*sqrt(c*w)) + {factor}*final(sqrt(w))
"""


@pytest.mark.parametrize(
    ("values", "factor", "count"),
    [("[0, inf]", "exp(-2*rho)", 0), ("[0, 5]", "exp(-2*rho)", 1), ("[0, inf]", "2", 1)],
)
def test_noise_that_fades_at_a_bound_and_a_discount_outside_final(values, factor, count):
    assert len(ocdsl.parse(MERTON.format(set=values, factor=factor)).warnings) == count

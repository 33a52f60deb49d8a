"""What `benchmarks/fuzz.py` has found."""

import pytest

import ocdsl

NOISY = "time t in [0, 1]\ncontrol u\nnoise W\ndx = u*dt + dW\n"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        NOISY + "state x = 1e308\nminimize integral(u^2/2) + final(x^2)",
        NOISY + "state x in [0, 2*pi] periodic = 1\nminimize integral(u^2 + (2 - 1e308)/2*(sin(x) - 1)^2)",
    ],
    ids=["start", "seam"],
)
def test_huge_numbers_bring_no_warning_from_numpy(text):
    assert ocdsl.parse(text).check().methods

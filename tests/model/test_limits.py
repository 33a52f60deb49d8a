"""Input past a limit is refused before anything large is made."""

import tracemalloc

import pytest

import ocdsl

CALLS = "let f0(a) = sin(a)\n" + "".join(f"let f{k + 1}(a) = f{k}(f{k}(a))\n" for k in range(40))
SQUARES = "param a0 = 1.0000001\n" + "".join(f"let a{k + 1} = a{k}*a{k}\n" for k in range(60))
PAST_LIMITS = {
    "param a = 9^9^9^9": "overflows",
    "param a = 1e999999999": "overflows",
    "param a = " + "9" * 5000: "overflows",
    "param a = exp(exp(100))": "overflows",
    "param a = 0^-1": "division by zero",
    SQUARES: "overflows",
    "state x[10^6 + 1] = 0": r"10\^6 states",
    "control u[600000], v[600000]": r"10\^6 controls",
    "state x[1e300] = 0": r"10\^6 states",
    "param A = zeros(10^5, 10^5)": r"10\^8 entries",
    "param A = eye(10^5)": r"10\^8 entries",
    "param a = sum(1..10^12)": r"10\^8 entries",
    "param a = linspace(0, 1, 10^10)": r"10\^8 entries",
    "param a = sum(i*j for i in 1..10^5, j in 1..10^5)": r"10\^8 entries",
    "param A = ones(10^5, 1) @ ones(1, 10^5)": r"10\^8 entries",
    "let r[10^8, 10^8] = 1": r"10\^8 entries",
    "param a = " + "(" * 201 + "1" + ")" * 201: "200",
    "param a = " + "[" * 100 + "1" + "]" * 100: "axes",
    CALLS + "let y = f40(t)": "too much",
    "# " + "x" * 10**7: "10 MB",
}


@pytest.mark.parametrize("text", PAST_LIMITS, ids=lambda text: text[:30])
def test_refused_in_little_memory(text):
    tracemalloc.start()
    try:
        with pytest.raises(ocdsl.ProblemError, match=PAST_LIMITS[text]) as refusal:
            ocdsl.parse(f"time t in [0, 1]\n{text}")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refusal.value.diagnostics[0].span.line > 1
    assert peak < 100e6


def test_an_array_that_a_loop_only_reads_is_counted_once():
    text = "time t in [0, 1]\nparam A = ones(400, 400), s = sum(A[i, j] for i in 1..400, j in 1..400)"
    assert ocdsl.parse(text).params["s"] == 160_000


def test_input_at_the_limits_is_accepted():
    nested = "-sin(1 + 2*" * 66 + "t" + ")" * 66
    text = f"time t in [0, 1]\nstate x[10^6] = 0\ncontrol u[10^6]\nnoise W[10^6]\ndx = (u + {nested})*dt + dW"
    assert (
        "λ = 2" in ocdsl.parse(text + "\nminimize integral(u @ u) + final(sum(cos(x)))").check().problem_class
    )

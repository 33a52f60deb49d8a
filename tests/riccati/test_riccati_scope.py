"""What `riccati` refuses, so that another method can be chosen."""

import pytest

import ocdsl

ODE, STEPS = "time t in [0, 1] | state x = 1 | control u | ", "time t in 0..3 | state x = 1 | control u | "
COST = " | minimize total(x^2 + u^2)"
FAMILY = "state x[{}] = 1 | control u | "


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (ODE + "x' = sin(x) + u | minimize integral(u^2)", 4, "'sin(x)' makes the dynamics nonlinear"),
        (ODE + "x' = u | minimize integral(u^2 + x^4)", 5, "'x^4' makes the cost not quadratic"),
        (ODE + "noise W | dx = u*dt + x*u*dW | minimize integral(u^2)", 5, "nonlinear"),
        (ODE + "x' = u | require final(x) == 0 | minimize integral(u^2)", 5, "constraint"),
        (ODE + "x' = u | minimize integral(x^2)", 5, "'u' has no quadratic cost"),
        (ODE + "x' = u | minimize integral(x^2 + u^2*(t < 0.5))", 5, "no quadratic cost at t = 1"),
        (ODE + "control v | x' = u - v | minimize integral(x^2 + (u + v)^2)", 6, "a mix of"),
        (ODE + "noise W | dx = u*dt + x*dW | minimize integral(x^2)", 6, "no quadratic cost"),
        (ODE + "x' = u | minimize integral(u^2)^2", 5, "not a sum"),
        (
            ODE.replace("1]", "inf]") + "x' = u | minimize average(u^2 + (x - sin(t))^2)",
            5,
            "changes with time",
        ),
        (STEPS + "noise w ~ normal(x^2, 1) | next(x) = u + w" + COST, 4, "the law of 'w' makes the dynamics"),
        (STEPS + "noise w ~ normal(x, 1) | next(x) = u*w" + COST, 4, "the law of 'w' makes the dynamics"),
        (STEPS + "noise w ~ bernoulli(u) | next(x) = x + w" + COST, 4, "probabilities of 'w' depend"),
        (
            STEPS + "noise w ~ normal(0, 1) | next(x) = u + abs(w)" + COST,
            5,
            "'abs(w)' is too far from linear",
        ),
        (STEPS + "noise w[9] ~ bernoulli(0.5) | next(x) = u + max(w)" + COST, 5, "too far from linear"),
        (
            "time t in [0, inf] | " + FAMILY.format(10**5) + "x' = u - x | minimize integral(u^2)",
            2,
            "limit is 2000",
        ),
        (
            "time t in [0, 1] | " + FAMILY.format(601) + "x' = u - x | minimize integral(u^2)",
            2,
            "limit is 600",
        ),
        ("time t in 0..10^9 | state x = 1 | control u | next(x) = x + u" + COST, 1, "GB"),
    ],
)
def test_refusals_name_their_line(text, line, words):
    verdict = ocdsl.parse(text.replace("|", "\n")).check().methods["riccati"]
    assert words in verdict.reason
    assert verdict.span.line == line


def test_a_param_can_decide_the_class():
    problem = ocdsl.parse(
        (ODE + "param k = 0, p = 2 | x' = u + k*sin(x) | minimize integral(u^p)").replace("|", "\n")
    )
    assert problem.solve().method == "riccati"
    assert not problem.with_params(k=1).check().methods["riccati"].applies
    assert not problem.with_params(p=4).check().methods["riccati"].applies

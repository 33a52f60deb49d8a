"""No trustworthy answer is an error that says why, and what cannot be honoured is refused."""

import signal

import pytest

import ocdsl

HEAD = "time t in [0, 1]; state x = 0; control u in [-1, 1]; x' = u; "  # the next line is the fifth
UNBOUNDED = "time t in [0, 1]; state x = 0; control u; x' = u; "


def parse(text):
    return ocdsl.parse(text.replace("; ", "\n"))


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        (
            HEAD + "require final(x) == 2; minimize integral(u^2)",
            "infeasible",
            "(line 5) together with the bounds of 'u'",
        ),
        (HEAD + "require x >= 2*t; minimize integral(u^2)", "infeasible", "'x >= 2*t' (line 5)"),
        (HEAD + "require x^2 >= 1; minimize integral(u^2)", "infeasible", "'x^2 >= 1' (line 5)"),
        (
            HEAD + "require final(x) <= 5; require integral(u^2) <= -1; minimize final(x)",
            "infeasible",
            "meets 'integral(u^2) <= -1' (line 6)",
        ),
        (
            HEAD + "require final(x) == 0.1; require final(x) == 0.2; minimize integral(u^2)",
            "infeasible",
            "(line 6)",
        ),
        (
            "time t in [0, 1]; state x = 1; x' = -x; require final(x) == 1; minimize integral(x)",
            "infeasible",
            "(line 4)",
        ),
        (
            "time t in 0..3; state x = 0; control u in [0, 1]; next(x) = x + u; "
            "require final(x) == 4; minimize total(u)",
            "infeasible",
            "(line 5)",
        ),
        (UNBOUNDED + "maximize final(x)", "unbounded", "(line 5) improves without limit as 'u' grows"),
        (UNBOUNDED + "minimize integral(u^2) - final(2*x^2)", "unbounded", "(line 5)"),
        (
            "variable T; time t in [0, T]; state x = 0; control u in [0, 1]; x' = u; maximize final(x)",
            "unbounded",
            "'T'",
        ),
        (
            "time t in [0, 1]; state x = 1, v = 0; control u; x' = v; v' = u - sin(x); maximize final(x)",
            "unbounded",
            "(line 6) improves without limit as 'u' grows",
        ),
        (
            UNBOUNDED + "require final(x) == 0; require integral(sqrt(1 + u^2)) == 0.5; maximize integral(x)",
            "infeasible",
            "(line 6)",
        ),
        (
            "time t in [0, 1]; state x = 0; control a; x' = cos(a); require final(x) == 2; minimize final(x)",
            "infeasible",
            "(line 5); if",
        ),
        (HEAD + "minimize integral(u^2 + log(u - 2))", "undefined", "'log(u - 2)' (line 5)"),
        (
            "time t in [0, 1]; state x = 0; control u; x' = u + sqrt(-1 - x^2); minimize integral(u^2)",
            "undefined",
            "'sqrt(-1 - x^2)' (line 4)",
        ),
        (HEAD + "minimize integral(u^2) + final(sqrt(-1 - x^2))", "undefined", "(line 5)"),
        (
            UNBOUNDED + "minimize integral((u - 1)^2 + (3 if x > 0.5 else 0))",
            "discontinuous",
            "'x > 0.5' (line 5)",
        ),
        (
            "variable T; time t in [0, T]; state x = 0; control u; x' = u*(1 if t < 0.5 else 2); "
            "require final(x) == 3; minimize T + integral(u^2)",
            "discontinuous",
            "'t < 0.5' (line 5)",
        ),
        (UNBOUNDED + "minimize integral(u^2 + 50*u^3)", "not optimal", "lower Hamiltonian"),
    ],
)
def test_no_answer(text, status, words, capfd):
    with pytest.raises(ocdsl.SolveError) as caught:
        parse(text).solve("direct")
    assert caught.value.status == status
    assert words in str(caught.value)
    assert len(caught.value.solution["x"]) == len(caught.value.solution.t)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "text",
    [
        UNBOUNDED + "minimize integral(x^2 + (u^2 - 1)^2)",  # only ever faster chatter comes near 0
        UNBOUNDED + "require final(x) == 1; minimize integral(x^2)",  # and only an impulse here
        "time t in [0, 2]; state x = 1; x' = x^2; minimize final(x)",  # x is infinite at t = 1
    ],
)
def test_a_problem_with_no_optimum_is_not_solved(text):
    with pytest.raises(ocdsl.SolveError):
        parse(text).solve("direct")


def test_too_few_iterations():
    with pytest.raises(ocdsl.SolveError, match="iterations") as caught:
        parse(HEAD + "minimize integral((x - 0.3)^2)").solve("direct", iterations=2)
    assert caught.value.status == "not converged"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (HEAD + "require x < 0.2 or u > 0; minimize final(x)", 5),
        (HEAD + "require final(x) != 0; minimize final(x)", 5),
        (HEAD + "require (u <= 0 if x > 0.5 else u <= 1); minimize final(x)", 5),
        (HEAD + "minimize integral(u^2) + at(0.5, u)", 5),
        ("time t in [0, 1]; state x = 0; control u in {-1, 1}; x' = u; minimize final(x)", 3),
        ("time t in [0, 1]; state x = 0; control u; noise W; dx = u*dt + dW; minimize final(x^4)", 4),
    ],
)
def test_refusals(text, line):
    with pytest.raises(ocdsl.ProblemError) as caught:
        parse(text).solve("direct")
    assert caught.value.diagnostics[0].span.line == line


def test_waypoints_in_the_wrong_order_are_not_passed_off_as_optimal():
    problem = parse(
        UNBOUNDED + "variable s in [0, 1]; guess s = 0.3; "
        "minimize integral(u^2) + at(0.7, (x - 1)^2) + 10*at(s, (x - 2)^2)"
    )
    with pytest.raises(ocdsl.SolveError, match="other order"):
        problem.solve("direct")


@pytest.mark.parametrize("delay", [0.002, 0.01, 0.02, 0.04, 0.08])
def test_ctrl_c(problems, delay, capfd):
    """Wherever it strikes: the delay counts processor time, of which this solve needs far more."""
    problem = ocdsl.load(problems / "spring.oc", T=500)
    handlers = {
        signal.SIGINT: signal.signal(signal.SIGINT, signal.default_int_handler),
        signal.SIGVTALRM: signal.signal(signal.SIGVTALRM, lambda *_: signal.raise_signal(signal.SIGINT)),
    }
    try:
        with pytest.raises(KeyboardInterrupt):
            problem.solve(
                "direct",
                progress=lambda label, done, total: done or signal.setitimer(signal.ITIMER_VIRTUAL, delay),
            )
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert capfd.readouterr() == ("", "")

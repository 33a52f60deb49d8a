"""What a derivation prints, what it refuses, and that it stays small."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sympy as sp

import ocdsl
from ocdsl.derive.structure import Unfit
from ocdsl.derive.symbolic import FORMS, derive

GOLDEN = Path(__file__).parent / "symbolic_golden"


def model(text):
    return ocdsl.parse(text.replace("; ", "\n")).model


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("*.oc")), ids=lambda path: path.stem)
def test_text(path, golden):
    golden(path.with_suffix(".txt"), ocdsl.load(path).derive().text() + "\n")


@pytest.mark.parametrize("name", ["spring", "names"])
def test_latex_and_markdown(name, golden):
    derivation = ocdsl.load(GOLDEN / f"{name}.oc").derive()
    golden(GOLDEN / f"{name}.tex", derivation.latex() + "\n")
    golden(GOLDEN / f"{name}.md", derivation.markdown() + "\n")


def test_new_names_keep_clear_of_the_users():
    problem = ocdsl.load(GOLDEN / "names.oc")
    derivation = problem.derive()
    own = {*problem.params, *problem.states, *problem.controls, "t", "W"}
    new = derivation.symbols.keys() - own
    assert new.isdisjoint({"λ", "ψ", "J_x", "J_t"})
    assert derivation.temperature == sp.Symbol("lambda") * sp.Symbol("lambda_")
    assert len({str(symbol) for symbol in derivation.symbols.values()}) == len(derivation.symbols)


def test_the_objects_work_with_sympy():
    derivation = ocdsl.load(GOLDEN / "rocket.oc").derive("pmp")
    names = "h v m T p_h p_v p_m".split()
    hamiltonian = sp.lambdify(
        [derivation.symbols[n] for n in names], derivation.hamiltonian.subs(derivation.values)
    )
    assert hamiltonian(1, 0.1, 0.8, 2, 1, 1, 1) == pytest.approx(0.1 + (2 - 3.1) / 0.8 - 1 - 4)
    with pytest.raises(AttributeError, match="costate_equations"):
        derivation.temperature  # noqa: B018


def test_a_maximised_objective_is_said_to_be_negated():
    text = "time t in [0, 1]; state x = 0; control u; x' = u; "
    gain, loss = (
        derive(model(text + o)) for o in ("maximize integral(x - u^2)", "minimize integral(u^2 - x)")
    )
    assert gain.hamiltonian == loss.hamiltonian
    assert "its negative" in gain.text()
    assert "its negative" not in loss.text()


CALM = "time t in [0, 1]; state x = 0; control u; x' = u; "
NOISY = "time t in [0, 1]; state x = 0; noise W; dx = u*dt + dW; "
STEPS = "time t in 0..3; state x = 0; control u; "


@pytest.mark.parametrize(
    ("text", "form", "line", "reason"),
    [
        (NOISY + "control u; minimize integral(u^2)", "pmp", 3, "'W' is a noise"),
        (NOISY + "control u in [0, 1]; minimize integral(u^2)", "linear-bellman", 5, "'u' is bounded"),
        (NOISY + "control u; minimize integral(u^4)", "riccati", 6, "'u^4' makes the cost not quadratic"),
        (NOISY + "control u; minimize variance(final(x))", "hjb", 6, "variance"),
        (
            NOISY + "control u; minimize integral(u^2); require integral(x) <= 1",
            "kolmogorov",
            7,
            "several times",
        ),
        (CALM + "minimize integral(u^2)", "bellman", 1, "time is continuous"),
        (CALM + "minimize integral(u^2)", "fokker-planck", 4, "no noise"),
        (CALM + "minimize integral(x^2)", "riccati", 3, "no quadratic cost"),
        (CALM + "minimize integral(u^2); require integral(x) == 1", "hjb", 6, "several times"),
        (CALM + "minimize integral(u^2); require final(x) in {-1, 1}", "pmp", 6, "choice among cases"),
        (CALM + "minimize integral(u^2) * final(x)", "hjb", 5, "not a sum"),
        (STEPS + "next(x) = x + u; minimize total(u^2)", "hjb", 1, "time is discrete"),
        (
            STEPS + "noise w ~ normal(0, 1); next(x) = u + w^2; minimize total(u^2)",
            "riccati",
            5,
            "linear in a noise",
        ),
        (STEPS + "unknown a ~ normal(0, 1); next(x) = a*u; minimize total(u^2)", None, 5, "learned at once"),
    ],
)
def test_a_form_that_does_not_apply_says_where_and_why(text, form, line, reason):
    with pytest.raises(Unfit, match=re.escape(reason)) as raised:
        derive(model(text), form)
    assert raised.value.span.line == line


def test_a_noisy_problem_is_told_why_it_has_no_temperature():
    derivation = derive(model(NOISY + "control u; minimize integral((1 + x^2)*u^2)"))
    assert "There is no linear-bellman form: R·ν changes with 'x'" in derivation.text()
    assert derivation.forms == ("hjb", "fokker-planck", "kolmogorov", "backward-drift")


def test_an_unknown_form_gets_a_suggestion():
    with pytest.raises(ocdsl.ProblemError, match="did you mean 'riccati'"):
        derive(model(CALM + "minimize integral(u^2)"), "ricatti")


@pytest.mark.parametrize("name", ["arm", "heat", "matrices"])
def test_a_family_is_printed_once_whatever_its_size(name):
    problem = ocdsl.load(GOLDEN / f"{name}.oc")
    small, large = (problem.with_params(n=n).derive().text().split() for n in (40, 400))
    assert len(small) == len(large)


def test_nested_lets_grow_the_output_in_proportion_also_off_the_main_thread():
    def length(depth):
        lets = "".join(f"let a{k + 1} = sin(a{k})*a{k} if a{k} > x else a{k}^2; " for k in range(depth))
        derivation = derive(
            model(
                f"time t in [0, 1]; state x = 0; control u; let a0 = x*u; {lets}x' = a{depth}; "
                "minimize final(x)"
            )
        )
        assert derivation.costate_equations
        return len(derivation.text())

    with ThreadPoolExecutor(1) as pool:
        short, long = pool.map(length, (100, 200))
    assert long < 2.5 * short


def test_algebra_that_would_explode_is_not_tried():
    derivation = derive(
        model(
            "param a = 0.1, b = 0.2, c = 0.3; time t in [0, 1]; state x = 1; control u; "
            "x' = (a + b + c)^90*x + (a^70 + b^90 + c)^12*u; minimize integral(x^2 + (a*b + c^5 + 1)^150*u^2)"
        )
    )
    assert len(derivation.text()) < 5000


def random_problem(rng):
    """One choice from each row."""
    discrete, noisy, n = rng.random() < 0.35, rng.random() < 0.45, rng.choice([0, 0, 2, 7])
    shape, total = f"[{n}]" * bool(n), "total" if discrete else "integral"
    x, u = ("sum(x)", "u[1]") if n else ("x", "u")
    squares = "u @ u" if n else "u^2"
    rate = rng.choice(["u", "k*u - x + y", "sin(x)*u + t", "m*u + 1", "cos(u)", "u^3 - abs(x)", "v*u", "0"])
    if discrete:
        noise = rng.choice(["normal(0, k)", "choice([-1, 2])", "uniform(0, 1)", "poisson(k)"])
        motion = f"next(x) = {rate}" + rng.choice([" + w", " + x*w", " + w^2"]) * noisy + f"; next(y) = {x}"
        times = ["time t in 0..2", "time t in 1..9", "time t in 0..inf"]
    else:
        noise = rng.choice(["wiener(k)", "wiener(1)"])
        motion = f"dx = ({rate})*dt" + rng.choice([" + dw", " + x*dw", " + u*dw"]) * noisy + f"; y' = {x}"
        times = ["time t in [0, k]", "time t in [0, 2]", "time t in [0, inf]", "time t in [0, T]; variable T"]
    rows = [
        ["param k = 2; let m = k + 1"],
        times,
        [
            f"state x{shape} {s}"
            for s in ("= 1", "= 1", "= free", "in [0, 5] = k", "~ normal(0, 1)", "in [-pi, pi] periodic = 0")
        ],
        ["state y = 0"],
        [
            f"control u{shape} {s}"
            for s in ("", "", "", "in [-1, k]", "in [0, inf]", "in {0, 1, 3}", "in 0..9")
        ],
        ["variable v in [0, 1]" if "v" in rate else ""],
        [f"noise w{shape} ~ {noise}" * noisy],
        [motion],
        [
            "",
            "",
            "",
            "",
            f"require {u} <= y + 1",
            "require y <= 3",
            "require final(y) == 1",
            f"require {total}({u}) <= 1",
            "stop when y >= 2",
            "require at(1, y) >= 0",
            f"require {squares} <= 4",
            f"stop when {u} > 0.5",
        ],
        [
            f"{sense} {form.format(cost)}{end}"
            for sense in ("minimize", "maximize -")
            for form in (f"{total}({{}})", f"{total}(0.9^t*({{}}))", "average({})")
            for cost in (
                f"{squares} + y^2",
                f"k*{squares} + ({x} - 1)^2",
                f"abs({u}) + y",
                f"{squares}*exp(y)",
                "1",
            )
            for end in ("", " + final(y^2)", " + at(1, y) + initial(y)")
        ],
    ]
    return "; ".join(rng.choice(row) for row in rows)


def exercise(text):
    """The number of forms that applied."""
    try:
        parsed = model(text)
        derivation = derive(parsed)
    except (ocdsl.ProblemError, Unfit):
        return 0
    assert {*derivation.forms, *derivation.refused, "hamiltonian"} == FORMS.keys()
    json.dumps(derivation.to_dict(), allow_nan=False)
    assert not re.search(r"Dummy|\bnan\b|\bzoo\b|\b_\w", derivation.text())
    latex = derivation.latex()
    assert latex.count("{") == latex.count("}")
    assert latex.count(r"\left") == latex.count(r"\right")
    assert all(getattr(derivation, name) is not None for name in derivation.results)
    return len(derivation.forms)


def test_any_mix_of_features_is_derived_or_refused():
    rng = random.Random(0)
    assert sum(exercise(random_problem(rng)) for _ in range(80)) > 80

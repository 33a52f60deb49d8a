"""What a notebook is given to show."""

import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import ocdsl
from ocdsl.results.density import Density
from ocdsl.results.simulation import Simulation

ROOT = Path(__file__).parents[2]
MARKUP = "<b>$x$ & </td>"
DYNAMICS = "time t in [0, 1]\nstate x = 1\ncontrol u\nx' = u\n"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("a - (b - c)", r"a - \left(b - c\right)"),
        ("(a + b)/c*a", r"\frac{a + b}{c} \, a"),
        ("a/b/c", r"\frac{\frac{a}{b}}{c}"),
        ("a*-b", r"a \, \left(-b\right)"),
        ("(-a)^2 - -a^2", r"{\left(-a\right)}^{2} - \left(-{a}^{2}\right)"),
        ("(a/b)^c", r"{\left(\frac{a}{b}\right)}^{c}"),
        ("2*3^a", r"2 \cdot {3}^{a}"),
        ("1e3^a", r"{\left(1 \times 10^{3}\right)}^{a}"),
        ("sum(i for i in 1..3)*a", r"\left(\sum_{\substack{i \in \left\{1, \dots, 3\right\}}} i\right) \, a"),
    ],
)
def test_a_formula_keeps_its_meaning(written, expected):
    latex = ocdsl.parse(f"param a = 1, b = 2, c = 3\nlet e = {written}\n{DYNAMICS}").latex()
    assert f"e = {expected} \\\\" in latex


def test_every_statement_is_set():
    for path in (ROOT / "tests" / "model" / "tour").glob("*.oc"):
        latex = ocdsl.load(path).latex()
        braces = re.sub(r"\\.|[^{}]", "", latex)
        assert braces.count("{") == braces.count("}"), path
        assert latex.count(r"\left") == latex.count(r"\right"), path


def test_params_show_their_present_values_and_long_things_their_size():
    problem = ocdsl.parse(f"param k = 1, A = 0, B = 0\nlet long = {'+'.join(['x'] * 300)}\n{DYNAMICS}")
    latex = problem.with_params(k=2.5e-9, A=np.eye(2), B=np.ones((30, 40))).latex()
    assert r"k = 2.5 \times 10^{-9}" in latex
    assert r"A = \begin{bmatrix} 1 & 0 \\ {} 0 & 1 \end{bmatrix}" in latex
    assert r"B \in \mathbb{R}^{30 \times 40}" in latex
    assert "see line 2" in latex


def test_a_string_stays_text_in_latex(tmp_path):
    (tmp_path / "data.csv").write_text("$\\href{a}<b>\n1\n2\n")
    (tmp_path / "p.oc").write_text(f'param k = load("data.csv", "$\\href{{a}}<b>")\n{DYNAMICS}')
    assert r"\mathtt{\$\backslash href\{a\}\lt b\gt }" in ocdsl.load(tmp_path / "p.oc").latex()


def test_text_stays_text_in_html():
    solution = ocdsl.parse(f"{DYNAMICS}minimize integral(x^2 + u^2)").solve()
    t, path = np.array([0.0, 1.0]), {"x": np.ones(2)}
    fans = {"fan": {"x": np.ones((2, 5))}, "examples": {"x": np.ones((2, 1))}}
    runs = Simulation(
        1, 0, {}, {}, np.ones(1), 0, {MARKUP: 1}, t, path, path, **fans, runs=1, states=("x",), discrete=False
    )
    for result in (replace(solution, notes=(MARKUP,)), runs):
        page = Page(result._repr_html_())
        assert MARKUP in page.text
        assert {"table", "img"} <= page.tags
        assert "b" not in page.tags


def test_a_density_is_a_table_and_a_plot():
    density = Density("expectation", np.linspace(0, 1, 5), {"x": np.arange(3.0)}, np.ones((5, 3)))
    page = Page(density._repr_html_())
    assert {"table", "img"} <= page.tags
    assert "peak at x" in page.text

"""A report is whole, stands alone, and keeps a file's text as text."""

import base64
import csv
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

import ocdsl
from ocdsl.cli.commands import app
from ocdsl.derive.symbolic.mathml import mathml

LINE = """param a = 1, b = 2*a
time t in [0, 1]
state x = b
control u
x' = u
minimize integral(u^2 + x^2)"""
MARKUP = "</pre></script><script>alert(1)</script><img src=x onerror=alert(1)>"
DATA = r"$\input{x}$<b>&.csv"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.sections, self.text = set(), [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]
        self.sections += [dict(attrs)["id"]] if tag == "section" else []

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def unplotted(monkeypatch):
    monkeypatch.setattr("ocdsl.results.report.page._picture", lambda result: "")


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_a_report_has_every_part_and_fetches_nothing(tmp_path):
    (tmp_path / "p.oc").write_text(LINE)
    result = run("solve", tmp_path / "p.oc", "--seed=7", "--option=tol=1e-7", "--report", tmp_path / "r.html")
    assert result.exit_code == 0
    page = Page((tmp_path / "r.html").read_text("utf-8"))
    assert page.sections == ["Answer", "Problem", "Derivation", "Evidence", "Run"]
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert {"math", "mfrac"} <= page.tags
    # The objective is 4 tanh 1.
    for wanted in (
        LINE,
        "3.04637662",
        "Costate equations",
        "seed7",
        "tol=1e-07",
        f"ocdsl {ocdsl.__version__}",
    ):
        assert wanted in page.text
    assert "url(" not in page.text and str(tmp_path) not in page.text
    (picture,) = (link for link in page.links if link.startswith("data:"))
    assert ElementTree.fromstring(base64.b64decode(picture.partition(",")[2])).tag.endswith("svg")


def test_a_saved_solution_has_the_same_report(tmp_path, unplotted):
    solution = ocdsl.parse(LINE, a=3).solve()
    solution.save(tmp_path / "run.npz")
    assert ocdsl.load_solution(tmp_path / "run.npz").report() == solution.report()


def test_a_bad_name_is_refused_before_the_work(tmp_path):
    (tmp_path / "p.oc").write_text(LINE)
    result = run("solve", tmp_path / "p.oc", "--report", tmp_path / "r.pdf")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "must end in .html" in result.stderr


@pytest.fixture
def hostile(tmp_path):
    """Markup in a comment, in the file's name, and in a string within a term's label."""
    (tmp_path / DATA).write_text("2\n3\n")
    path = tmp_path / "<i>&amp;.oc"
    objective = f'maximize -integral(x^2*sum(load("{DATA}"))) - a*integral(u^2)'
    path.write_text(f"# {MARKUP}\n{LINE.partition('minimize')[0]}{objective}")
    return ocdsl.load(path)


def test_a_files_text_stays_text_in_html(hostile, tmp_path, unplotted):
    solution = hostile.solve()
    page = Page(solution.report())
    assert page.tags.isdisjoint({"script", "img", "b", "i"})
    assert MARKUP in page.text and "<i>&amp;.oc" in page.text
    assert r"\input{" not in hostile.latex() + hostile.derive().latex()
    # A saved solution reads no data file.
    solution.save(tmp_path / "run.npz")
    loaded = ocdsl.load_solution(tmp_path / "run.npz")
    assert "mfrac" not in Page(loaded.report()).tags
    assert "mfrac" in Page(loaded.report(problem=hostile)).tags


def test_a_files_text_stays_text_in_labels_and_csv(hostile, tmp_path):
    sweep = hostile.sweep({"a": [1, 2]})
    figure = sweep.plot(tmp_path / "sweep.png")  # as mathematics, the label would not parse
    assert DATA in figure.axes[-1].get_ylabel()
    sweep.save(tmp_path / "sweep.csv")
    header = next(csv.reader((tmp_path / "sweep.csv").read_text("utf-8").splitlines()))
    assert sum(cell.startswith("'-") for cell in header) == 2
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in header)


def test_mathml_holds_no_markup_of_its_source():
    page = Page(mathml(r"\text{<script>alert(1)</script> &lt;b&gt;} < x"))
    assert page.tags <= {"math", "mrow", "mtext", "mo", "mi"}


def test_other_results_have_reports(tmp_path, unplotted):
    problem = ocdsl.parse(LINE)
    swept = Page(problem.sweep({"a": [1, 2]}).report())
    assert swept.sections == ["Answer", "Problem", "Derivation", "Run"]
    assert "12.18551" in swept.text  # 16 tanh 1
    density = ocdsl.load(ocdsl.examples()["ornstein_uhlenbeck"]).density(points=41)
    assert Page(density.report()).sections == ["Answer", "Run"]

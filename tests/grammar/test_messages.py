from pathlib import Path

import pytest

from ocdsl_grammar import Diagnostic, Source, Span, parse, parse_expression, tree

BAD = sorted(Path(__file__).with_name("bad").glob("*.oc"))


@pytest.mark.parametrize("path", BAD, ids=lambda path: path.stem)
def test_messages(path, golden):
    parsed = parse(path.read_text(encoding="utf-8"), path.name)
    assert len(parsed.diagnostics) == sum(isinstance(node, tree.Broken) for node in parsed.statements) > 0
    golden(path.with_suffix(".txt"), "".join(f"{parsed.source.render(d)}\n" for d in parsed.diagnostics))


@pytest.mark.parametrize(
    ("text", "keyword", "names"),
    [
        ("param a = 2x, b = f(c, d), e", "param", ("a", "b", "e")),
        ("control a, b in [0, 1]", "control", ("a", "b")),
        ("stat x = 0, y = 1", "state", ("x", "y")),
        ("state x(0) = 1", "state", ("x",)),
        ("let r[i] = 2i for i in 1..n, j in 1..n", "let", ("r",)),
        ("enum Move = [left, right]", "enum", ("Move", "left", "right")),
        ("require x = 1", "require", ()),
        ("min integral(u^2)", "minimize", ()),
        ("x' = 2x", "", ("x",)),
        ("dx = 2dW", "", ("dx",)),
        ("next(x[i]) = 2x", "", ("x",)),
        ("dx/dt = v", "", ("x",)),
        ("x' = v; v' = -x", "", ("x", "v")),
    ],
)
def test_a_broken_statement_keeps_its_names(text, keyword, names):
    (broken,) = parse(text, "a.oc").statements
    assert (broken.keyword, broken.names) == (keyword, names)


@pytest.mark.parametrize(
    "bad", ["x' = (1 + f(2", "param a = [1,", "x' = 1 +", "param a = 1,", "x' = (2x", "$"]
)
@pytest.mark.parametrize(
    "good", ["state y = 0", "y[i]' = 1", "next(y) = 1", "minimize final(y)", "stop when y"]
)
def test_the_next_statement_survives(bad, good):
    parsed = parse(f"{bad}\n{good}\ncontrol u\n", "a.oc")
    assert [d.span.line for d in parsed.diagnostics] == [1]
    assert parsed.statements[1:] == parse(f"{good}\ncontrol u", "a.oc").statements


@pytest.mark.parametrize(
    "text", ["", "# nothing", "1 +", "[1, 2", "1\n2", "a = 1", "1 for i in 1..2", "state x"]
)
def test_a_bad_lone_expression(text):
    source, node, (diagnostic,) = parse_expression(text, "--set a")
    assert node is None
    assert source.render(diagnostic).startswith("--set a:")


@pytest.mark.parametrize(
    ("text", "span", "shown"),
    [
        ("\ta = b", (1, 2, 1, 3), ["  1 |     a = b", "    |     ^ fix"]),
        ("速度 = 速", (1, 6, 1, 7), ["  1 | 速度 = 速", "    |        ^^ fix"]),
        ("\x1b[2J\u202e x", (1, 7, 1, 8), ["  1 | \ufffd[2J\ufffd x", "    |       ^ fix"]),
        ("ab", (1, 3, 1, 4), ["  1 | ab", "    |   ^ fix"]),
        ("ab", (2, 1, 2, 1), ["  2 |", "    | ^ fix"]),
        ("a (b\nc)", (1, 3, 2, 3), ["  1 | a (b", "    |   ^^ fix"]),
    ],
)
def test_carets_sit_under_their_place(text, span, shown):
    assert Source("a.oc", text).render(Diagnostic(Span(*span), "message", "fix")).split("\n")[1:] == shown

import pytest

from ocdsl_grammar import Span, parse, parse_expression, unparse
from ocdsl_grammar import tree as t
from ocdsl_grammar.parser import _grammar

HERE = {"span": Span(1, 1, 1, 1)}


def read(text):
    parsed = parse(text, "a.oc")
    assert not parsed.diagnostics, parsed.source.render(parsed.diagnostics[0])
    return list(parsed.statements)


def e(text):
    _, node, diagnostics = parse_expression(text, "a")
    assert not diagnostics
    return node


def test_the_grammar_has_no_conflicts():
    assert _grammar(strict=True).options.parser == "lalr"


FAMILY = t.Clause((t.Loop(e("i"), e("1..n"), **HERE),))
STATEMENTS = {
    "param a = 1": (t.Param, e("a"), e("1")),
    "let e = m*v": (t.Assignment, "let", e("e"), (), e("m*v")),
    "let r[i] = i for i in 1..n": (t.Assignment, "let", e("r"), (e("i"),), e("i"), FAMILY),
    "let f(a, b) = a": (t.Function, e("f"), (e("a"), e("b")), e("a")),
    "enum Move = {up, down}": (t.Enum, e("Move"), (e("up"), e("down"))),
    "time t in 0..inf": (t.Time, e("t"), e("0..inf")),
    "state x[2] in S periodic = free": (
        t.Declaration,
        "state",
        e("x"),
        (e("2"),),
        e("S"),
        "periodic",
        e("free"),
    ),
    "state x reflecting ~ f(0)": (t.Declaration, "state", e("x"), (), None, "reflecting", None, e("f(0)")),
    "control u": (t.Declaration, "control", e("u")),
    "variable T in [1, 2]": (t.Declaration, "variable", e("T"), (), e("[1, 2]")),
    "unknown p ~ q": (t.Declaration, "unknown", e("p"), (), None, None, None, e("q")),
    "noise W[i] ~ w for i in 1..n": (
        t.Declaration,
        "noise",
        e("W"),
        (e("i"),),
        None,
        None,
        None,
        e("w"),
        FAMILY,
    ),
    "x[i]' = 1 for i in 1..n": (t.Assignment, "ode", e("x"), (e("i"),), e("1"), FAMILY),
    "dx = dW": (t.Assignment, "sde", e("dx"), (), e("dW")),
    "next(x[1]) = next(y)": (t.Assignment, "step", e("x"), (e("1"),), e("next(y)")),
    "require a during p, q": (t.Require, e("a"), t.Clause(phases=(e("p"), e("q")))),
    "require a if b else c for i in 1..n if d during p": (
        t.Require,
        e("a if b else c"),
        t.Clause(FAMILY.loops, e("d"), (e("p"),)),
    ),
    "phase boost until t1": (t.Phase, e("boost"), e("t1")),
    "jump m[1] = 5 after boost": (t.Jump, e("m"), (e("1"),), e("5"), e("boost")),
    "stop when x": (t.Stop, e("x")),
    "observe ys ~ f(x) at times": (t.Observe, e("ys"), e("f(x)"), e("times")),
    "maximize -x": (t.Objective, "maximize", e("-x")),
    "guess x = t": (t.Assignment, "guess", e("x"), (), e("t")),
    "domain x in [a, b]": (t.Assignment, "domain", e("x"), (), e("[a, b]")),
    "solve with hjb": (t.SolveWith, e("hjb"), ()),
    "solve with pice(a = 1, b = [1, x])": (t.SolveWith, e("pice"), ((e("a"), e("1")), (e("b"), e("[1, x]")))),
}


@pytest.mark.parametrize("text", STATEMENTS)
def test_each_statement(text):
    kind, *fields = STATEMENTS[text]
    assert read(text) == [kind(*fields, **HERE)]
    assert unparse(read(text)) == f"{text}\n"


def test_the_nodes_of_an_expression():
    a, b, two = t.Name("a", **HERE), t.Name("b", **HERE), t.Number("2.5e3", **HERE)
    assert e("a - b + 2.5e3") == t.Chain((a, b, two), ("-", "+"), **HERE)
    assert e("a <= b in a") == t.Comparison((a, b, a), ("<=", "in"), **HERE)
    assert e("a if b else 2.5e3") == t.Conditional(a, b, two, **HERE)
    assert e("a[b, 2.5e3]") == t.Subscript(a, (b, two), **HERE)
    assert e("{a, 'x # y −'}") == t.Set((a, t.Text("x # y −", **HERE)), **HERE)
    loops = (t.Loop(a, t.Range(b, two, **HERE), **HERE),)
    assert e("[b for a in b..2.5e3]") == t.Comprehension(b, loops, None, True, **HERE)
    assert e("a(b for a in b..2.5e3 if a)") == t.Call(
        a, (t.Comprehension(b, loops, a, False, **HERE),), **HERE
    )


@pytest.mark.parametrize(
    ("bare", "grouped"),
    [
        ("-x^2", "-(x^2)"),
        ("2^-1", "2^(-1)"),
        ("a^b^c", "a^(b^c)"),
        ("a^-b*c", "(a^(-b))*c"),
        ("-a*b", "(-a)*b"),
        ("a + b @ c/d", "a + (b @ c/d)"),
        ("a[1]^2", "(a[1])^2"),
        ("1 .. n - 1", "1..(n - 1)"),
        ("i in 1..n", "i in (1..n)"),
        ("not a < b", "not (a < b)"),
        ("not a and b or c", "((not a) and b) or c"),
        ("a or b if c or d else e", "(a or b) if (c or d) else e"),
        ("a if b else c if d else e", "a if b else (c if d else e)"),
    ],
)
def test_precedence(bare, grouped):
    assert e(bare) == e(grouped)
    assert unparse(e(grouped)) == bare


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("\ufeffparam a = 1\r\nparam b = 2\rparam\tc = 3 # c\n", "param a = 1, b = 2, c = 3"),
        ("x' = a +\n\n# why\n b", "x' = a + b"),
        ("x' = a\n# why\n - b\n * c", "x' = a - b*c"),
        ("x' = f(a\n, b\n)", "x' = f(a, b)"),
        ("x' =\n a\n if b\n and c\n or d\n else e", "x' = a if b and c or d else e"),
        ("x[i]' = 1\n for i in S\n if i > 1\n during a,\n b", "x[i]' = 1 for i in S if i > 1 during a, b"),
        ("state x ~\n f(1),\n dy = 2", "state x ~ f(1), dy = 2"),
        ("minimize\n  a", "minimize a"),
        ("observe y ~ f(x)\n at times", "observe y ~ f(x) at times"),
        ("x′ = −a × b · c\u00a0+ 1", "x' = -a*b*c + 1"),
        ("x’ = a ≤ b ≥ c ≠ d", "x' = a <= b >= c != d"),
        ("param a = load(“a.csv”, ‘b’), b = 'c'", 'param a = load("a.csv", "b"), b = "c"'),
        ("param e\u0301 = 1", "param é = 1"),
        ("minimise +a**2", "minimize a^2"),
        ("maximise(a)", "maximize a"),
        ("param a = f([1, 2,], {3,}, x[1,], # c\n)", "param a = f([1, 2], {3}, x[1])"),
        ("param a = [i for i in S for j in S,]", "param a = [i for i in S, j in S]"),
        ("time t in [0, inf)", "time t in [0, inf]"),
        ("control u ∈ (−∞, ∞)", "control u in [-inf, inf]"),
        ("time t in 0..3", "time t in 0 .. 3"),
        ("x'[i] = 1", "x[i]' = 1"),
        ("next(x)[i] = 1", "next(x[i]) = 1"),
        ("require a not in S", "require not (a in S)"),
        ("require a, b for i in S, j in S", "require a for i in S, j in S\nrequire b for i in S, j in S"),
        ("next(x) = 1, next(y) = 2", "next(x) = 1\nnext(y) = 2"),
        ("jump a = 1, b = 2 after p", "jump a = 1 after p\njump b = 2 after p"),
        ("control a in [0, 1], b", "control a in [0, 1]\ncontrol b"),
        ("variable t1, t2", "variable t1\nvariable t2"),
        ("param a = [1 - 2, 1-2, (1 -2), x[n -1]]", "param a = [1 - 2, 1 - 2, 1 - 2, x[n - 1]]"),
        ("solve with hjb()", "solve with hjb"),
    ],
)
def test_other_spellings(text, plain):
    assert read(text) == read(plain)


WORDS = """state phase time param at stop during until next periodic reflecting free solve with when after let
require minimize observe domain guess noise control enum jump statement lambda E π θ x_1 x₁ गति""".split()


@pytest.mark.parametrize("word", WORDS)
def test_keywords_count_only_by_position(word):
    lines = [
        "state x = x", "control x", "x' = x", "x[x[1]]' = x", "x'[1] = x(x)", "x = x during x", "next(x) = x",
        "phase x until x", "jump x = x after x", "observe x ~ x at x", "stop when x", "solve with x(x = x)",
        "state x in x periodic = x", "require x", "minimize x",
    ]  # fmt: skip
    if word in ("require", "minimize", "observe"):
        lines.remove("x = x during x")
    text = "\n".join(lines).replace("next", "NEXT").replace("x", "\0").replace("NEXT", "next")
    expected = unparse(read(text.replace("\0", "NAME"))).replace("NAME", word)
    assert unparse(read(text.replace("\0", word))) == expected


def test_spans_are_places_in_the_original_text():
    param, dynamics = read("\ufeffparam\tθ = (a − b) × ∞ # c\r\nx′ = f(a,\r\n   b[2])  during p")
    assert param.span == (1, 7, 1, 22)
    assert param.name.span == (1, 7, 1, 8)
    assert param.value.span == (1, 11, 1, 22)
    assert [operand.span for operand in param.value.operands] == [(1, 12, 1, 17), (1, 21, 1, 22)]
    assert dynamics.span == (2, 1, 3, 9)
    assert dynamics.value.arguments[1].span == (3, 4, 3, 8)
    assert dynamics.clause.phases[0].span == (3, 18, 3, 19)


@pytest.mark.parametrize("text", ["", "\n \n", "# only a comment"])
def test_an_empty_file(text):
    assert read(text) == []

import pytest

from ocdsl_grammar import MAX_BYTES, MAX_NESTING, MAX_TREE_DEPTH, parse, parse_expression, unparse
from ocdsl_grammar.limits import MAX_DIAGNOSTICS, plainly_too_deep

NESTS = {
    "parentheses": lambda n: "(" * n + "1" + ")" * n,
    "arrays": lambda n: "[" * n + "1" + "]" * n,
    "calls": lambda n: "f(1 + 2*" * n + "1" + ")" * n,
    "minus": lambda n: "- " * n + "1",
    "minus in parentheses": lambda n: "-(" * n + "1" + ")" * n,
    "not": lambda n: "not " * n + "1",
    "powers": lambda n: "2^" * n + "1",
    "starred powers": lambda n: "2 ** " * n + "1",
    "conditionals": lambda n: "1 if a < b else " * n + "0",
    "subscripts": lambda n: "x" + "[1]" * n,
}
FILLER = "# " + "(" * 60_000 + "\nparam s = '" + "[" * 300 + "'\n"


@pytest.mark.parametrize("nest", NESTS.values(), ids=NESTS)
@pytest.mark.parametrize("before", ["\n\n", FILLER], ids=["short", "long"])
def test_the_limit_on_nesting_is_exact(nest, before):
    parsed = parse(f"{before}param a = 1 - {nest(MAX_NESTING)}".replace("1 - not", "not"), "a.oc")
    assert not parsed.diagnostics
    assert not parse(unparse(parsed.statements), "a.oc").diagnostics
    (diagnostic,) = parse(f"{before}param a = {nest(MAX_NESTING + 1)}", "a.oc").diagnostics
    assert diagnostic.span.line == 3
    assert "nested" in diagnostic.message


@pytest.mark.parametrize("nest", NESTS.values(), ids=NESTS)
def test_nesting_late_in_a_long_file_is_found_without_parsing(nest):
    text = "require x[1]^2 <= (1 if -a else not b)\n" * 5000 + f"param a = {nest(1000)}\n"
    assert plainly_too_deep(text).span.line == 5001
    assert not parse(text, "a.oc").complete


def test_kinds_of_nesting_add_up():
    assert parse_expression("(" * 150 + "-" * 100 + "1" + ")" * 150, "a")[1] is None


def test_a_tree_is_never_very_deep():
    def nest(n):
        return "(a or b and c < d..e + f*" * n + "1" + ")" * n

    assert parse_expression(nest(MAX_TREE_DEPTH // 6), "a")[1] is not None
    assert parse_expression(nest(MAX_TREE_DEPTH // 6 + 1), "a")[1] is None


def test_a_chain_that_the_search_misses_stops_the_parser_early():
    text = "2^((((((1))))))^" * 20_000 + "1"
    _, _, (diagnostic,) = parse_expression(text, "a")
    assert diagnostic.span.column < len(text) / 5


def test_the_limit_on_size_counts_bytes():
    assert not parse("#" * MAX_BYTES, "a.oc").diagnostics
    parsed = parse("param a = 1\n#" + "θ" * (MAX_BYTES // 2), "a.oc")
    (diagnostic,) = parsed.diagnostics
    assert (diagnostic.span.line, parsed.complete) == (2, False)
    assert len(parsed.source.render(diagnostic)) < 400


def test_diagnostics_are_capped():
    parsed = parse("what is this\n" * 10_000, "a.oc")
    assert (len(parsed.diagnostics), parsed.complete) == (MAX_DIAGNOSTICS + 1, False)


def test_the_rest_of_a_long_broken_statement_is_skipped():
    parsed = parse("param A = [2x,\n" + "1, 2, 3,\n" * 5000 + "]\nstate x = 2y", "a.oc")
    assert [d.span.line for d in parsed.diagnostics] == [1, 5003]


def test_long_is_not_deep():
    _, total, _ = parse_expression(" + ".join(["x"] * 20_000), "a")
    assert len(total.operands) == 20_000
    _, matrix, _ = parse_expression(str([[-1.5] * 100] * 100), "a")
    assert [len(row.items) for row in matrix.items] == [100] * 100

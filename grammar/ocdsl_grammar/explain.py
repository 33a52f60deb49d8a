"""Says what is wrong where the parser stopped, and how to mend it."""

import unicodedata
from collections.abc import Callable
from itertools import takewhile

from ocdsl_grammar.diagnostics import Diagnostic, Span, shorten
from ocdsl_grammar.failure import Failure
from ocdsl_grammar.scanner import (
    CLOSER_OF,
    CLOSERS,
    DECLARERS,
    JOINS_NEXT_LINE,
    KEYWORDS,
    OPERAND_ENDS,
    RELATIONS,
    RESERVED,
    is_name,
)

_EXAMPLES = {
    "param": "param a = 1, b = 2*a",
    "let": "let f(a, b) = a*b",
    "enum": "enum Move = {left, right}",
    "time": "time t in [0, 1]",
    "state": "state x in [-1, 1] = 0",
    "control": "control u in [-1, 1]",
    "variable": "variable T in [0.1, 10]",
    "noise": "noise W ~ wiener(1)",
    "unknown": "unknown p ~ beta(1, 1)",
    "require": "require final(x) == 1",
    "phase": "phase boost until 2, coast",
    "jump": "jump m = m - 5 after boost",
    "stop": "stop when x >= 1",
    "observe": "observe ys ~ normal(x, 0.1) at times",
    "minimize": "minimize integral(u^2)",
    "maximize": "maximize final(x)",
    "guess": "guess x = 1 - t",
    "domain": "domain x in [-2, 2]",
    "solve": "solve with direct(tol = 1e-8)",
    "": "x' = v, dx = u*dt + dW or next(x) = x + u",
}
_FOREIGN_SYMBOLS = {
    "&&": "write 'and'",
    "&": "write 'and'",
    "||": "write 'or'",
    "|": "write 'or', or abs(x) for an absolute value",
    "!": "write 'not'",
    "%": "write mod(a, b) for a remainder; a comment starts with '#'",
    "//": "a comment starts with '#'; floor(a/b) divides whole numbers",
    "/*": "a comment starts with '#'",
    "=<": "write '<='",
    "=>": "write '>='",
    "<>": "write '!='",
    "~=": "write '!='",
    ":=": "write '='",
    ".*": "write '*', which works element by element",
    "./": "write '/', which works element by element",
    ".^": "write '^', which works element by element",
    "?": "write 'a if condition else b'",
    "\\": "remove it: a line goes on after an operator or a comma; solve(A, b) solves a system",
    "√": "write sqrt(x)",
    "∫": "write integral(…)",
    "∑": "write sum(…), or total(…) over the steps",
    "°": "angles are in radians: write *pi/180",
    "…": "write a range as a..b",
}
_RAISED = dict(zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+", strict=True))
_OPERAND_STARTS = frozenset({"NAME", "NUMBER", "STRING", "(", "{"})


def explain(failure: Failure) -> Diagnostic:
    return next(filter(None, (rule(failure) for rule in _RULES)), None) or _unexpected(failure)


def _wrong_keyword(f: Failure) -> Diagnostic | None:
    if not f.keyword or f.tokens[0].kind == f.keyword:
        return None
    last = {"subject to": 1, "such that": 1, "s .": 3}.get(" ".join(t.text for t in f.tokens[:2]), 0)
    written = (" " if last == 1 else "").join(token.text for token in f.tokens[: last + 1])
    fix = f"did you mean '{f.keyword}'?"
    return f.says(f"no statement starts with '{shorten(written)}'", fix, -f.index, last - f.index)


def _invalid_word(f: Failure) -> Diagnostic | None:
    if f.kind != "INVALID":
        return None
    word, (line, column, _, _) = f.at(0).text, f.at(0).span
    characters = (c for c in dict.fromkeys(word) if not is_name(f"a{c}"))
    position = word.index(next(characters)) if is_name(word[0]) else 0
    raised = "".join(takewhile(_RAISED.__contains__, word[position : position + 20]))
    span = Span(line, column + position, line, column + position + max(1, len(raised)))
    if raised:
        power = f"{shorten(word[:position])}^{''.join(_RAISED[c] for c in raised)}"
        return Diagnostic(span, "a power is written with '^'", f"write '{power}'")
    return _foreign(span, word[position])


def _foreign(span: Span, symbol: str) -> Diagnostic:
    if symbol in _FOREIGN_SYMBOLS:
        return Diagnostic(span, f"'{symbol}' is not part of the language", _FOREIGN_SYMBOLS[symbol])
    name = f"U+{ord(symbol):04X} {unicodedata.name(symbol, '')}".strip()
    shown = f"'{symbol}'" if symbol.isascii() and symbol.isprintable() else name
    return Diagnostic(span, f"unexpected character {shown}", "remove it, or put it in a comment after '#'")


def _foreign_symbol(f: Failure) -> Diagnostic | None:
    if f.at(0).type != "FOREIGN":
        return None
    match f.kind:
        case '"':
            return f.says("this text has no closing quote", 'end it with " on the same line')
        case ";" if f.bracket == "[":
            return f.says("';' does not separate rows", "give each row its brackets: [[1, 2], [3, 4]]")
        case ";":
            return f.says("';' does not end a statement", "remove it, and write one statement a line")
        case ":" if f.bracket == "[" and f.before in ("[", ","):
            return f.says("':' does not select entries", "write a range, x[1..n], or A[i] for a row")
        case ":" if f.open or "in" in f.passed:
            return f.says("a range is written with '..'", "write a..b, which includes both ends")
        case ":":
            return f.says("':' is not part of the language", _example(f))
        case "." if f.before == "NAME" and f.at(1).text == "T":
            return f.says("'.T' does not transpose", f"write transpose({f.word(-1)})", 0, 1)
        case "." if f.before == "NAME" and f.at(1).kind == "NAME":
            fix = f"write '{f.word(1)}' alone if it is built in, or join the words with '_'"
            return f.says("a name cannot hold a '.'", fix, -1, 1)
        case dots if dots.startswith("..."):
            if f.at(1).span.line > f.at(0).span.line or not f.at(1).kind:
                return f.says(
                    "'...' does not continue a line", "remove it, and end the line with an operator"
                )
            return f.says("a range has two dots", "write a..b, with a digit on each side of a decimal point")
    return _foreign(f.at(0).span, f.kind)


def _dynamics(f: Failure) -> Diagnostic | None:
    if f.keyword != "":
        return None
    name = shorten(f.tokens[0].text)
    if f.kind == "/" and f.at(1).text == "dt" and "'" in f.expected:
        state = name.removeprefix("d") or "x"
        return f.says("a derivative is written with a prime", f"write {state}' = …", -f.index, 1)
    if f.kind == "(" and f.before == "'":
        return f.says("a state takes no time argument", f"write {name}' = …, and {name} for {name}(t)")
    if f.kind == "NAME" and f.index == 1 and name == "next":
        return f.says("'next' needs parentheses", f"write next({f.word(0)}) = …", -1, 0)
    if f.kind == "==" and f.before == "'":
        return f.says("dynamics are written with one '='", f"write {name}' = …")
    if f.kind == "(" and f.index == 1 and f.at(2).kind == ")" and f.at(3).kind == "=":
        if f.at(1).kind == "NUMBER":
            return f.says("a state's start goes in its declaration", f"write 'state {name} = …'", -1, 2)
        fix = f"write 'let {name}({f.word(1)}) = …', or 'require final({name}) == …' for an end condition"
        return f.says("this definition has no keyword", fix, -1, 2)
    return None


def _missing_keyword(f: Failure) -> Diagnostic | None:
    if f.keyword != "" or f.passed & {"=", "'"}:
        return None
    if f.index == 0 and f.kind in JOINS_NEXT_LINE | CLOSERS:
        return f.says(
            f"a statement cannot start with '{f.word(0)}'", "join it to the statement it belongs to"
        )
    if f.index == 1 and f.kind == "NAME":
        fix = f"start with one of: {', '.join(filter(None, _EXAMPLES))}"
        return f.says(f"no statement starts with '{f.word(-1)}'", fix, -1)
    kinds = {token.kind for token in f.tokens}
    if "=" in kinds or f.tokens[0].kind == "next":
        return None
    if kinds & RELATIONS:
        fix = "put 'require' before a constraint"
    elif "in" in kinds:
        fix = "put 'time', 'state', 'control', 'variable' or 'require' before it"
    elif "~" in kinds:
        fix = "put 'noise', 'unknown' or 'state' before it"
    else:
        fix = "put 'minimize' before an objective, or end the line above with an operator to go on with it"
    return f.says("this statement has no keyword", fix, -f.index, len(f.tokens) - f.index - 1)


def _prime(f: Failure) -> Diagnostic | None:
    if f.kind != "'":
        return None
    if f.before == "'":
        x = f.word(-2) if f.at(-2).kind == "NAME" else "x"
        fix = f"add a state for the rate: {x}' = {x}_rate, then {x}_rate' = …"
        return f.says("a second derivative is not allowed", fix, -1, 0)
    if f.before not in OPERAND_ENDS:
        return f.says("this text has no closing quote", "end it with ' on the same line")
    x = f.word(-1) if f.before == "NAME" else "…"
    if f.after_head and f.keyword in DECLARERS:
        return f.says("a derivative cannot be declared", f"give it a name of its own, v, and write {x}' = v")
    fix = f"write transpose({x}); for a derivative, name its right side with 'let' and use that"
    return f.says("a prime here could be a transpose or a derivative", fix)


def _brackets(f: Failure) -> Diagnostic | None:
    if not f.open:
        return (
            f.says(f"this '{f.kind}' closes nothing", "remove it, or open it") if f.kind in CLOSERS else None
        )
    closer, step = CLOSER_OF[f.bracket], f.open[-1]
    if f.before_bracket == "in" and (f.bracket, f.kind) in (("[", ")"), ("(", ",")):
        fix = "write [a, b]; only an infinite end may be open"
        return f.says("an interval includes its ends", fix, 0 if f.kind == ")" else step)
    if f.kind in CLOSERS and f.kind != closer:
        line, column, _, _ = f.at(step).span
        return f.says(
            f"this '{f.kind}' does not match the '{f.bracket}' at {line}:{column}", f"write '{closer}'"
        )
    if not f.kind:
        return f.says(f"this '{f.bracket}' is never closed", f"add the missing '{closer}'", step)
    if f.kind == "," and f.bracket == "(" and f.before_bracket not in ("NAME", "next") and ")" in f.expected:
        return f.says("parentheses hold one value", "write a vector in square brackets: [a, b]")
    return None


def _declaration(f: Failure) -> Diagnostic | None:
    if f.kind in RESERVED and "NAME" in f.expected and "NUMBER" not in f.expected:
        return f.says(f"a name is needed here, and '{f.kind}' is reserved", _example(f))
    if f.keyword in DECLARERS and f.kind in ("periodic", "reflecting"):
        fix = f"write it as: state x in [-pi, pi] {f.kind} = 0"
        return f.says(f"'{f.kind}' comes once, between the set and the start", fix)
    if f.keyword == "solve" and f.bracket == "(" and "=" in f.expected:
        return f.says("an option needs a name and a value", _example(f), -1)
    if not f.after_head:
        return None
    name = f.word(-1)
    if f.kind == "(" and f.keyword in DECLARERS | {"guess"}:
        fix = f"write '{f.keyword} {name}{' = …' if f.keyword in ('state', 'guess') else ''}'"
        return f.says(f"'{name}' takes no argument here", f"{fix}; a shape goes in square brackets")
    if f.kind in RELATIONS - {"==", "!="} and f.keyword in DECLARERS:
        interval = "[a, inf]" if f.kind.startswith(">") else "[-inf, b]"
        return f.says("a bound is written as a set", f"write '{name} in {interval}'")
    if f.kind == "NAME" and f.keyword in DECLARERS:
        return f.says(f"unexpected '{f.word(0)}' after '{name}'", f"put a comma between names; {_example(f)}")
    if f.keyword == "param" and f.kind == "(":
        return f.says("a param takes no arguments", f"define a function with 'let {name}(…) = …'")
    if f.keyword == "param" and f.kind == "[":
        return f.says("a param takes its shape from its value", f"write '{name} = [1, 2, …]'")
    if f.keyword in ("param", "let", "guess") and f.kind in ("", ",", "in"):
        hint = ", or declare it with 'variable' to optimise it" if f.keyword == "param" else ""
        return f.says(f"'{name}' has no value", f"write '{name} = …'{hint}", -1)
    return None


def _equals(f: Failure) -> Diagnostic | None:
    if f.kind == "==" and "=" in f.expected:
        return f.says("'==' compares, and '=' defines", "write '='")
    if f.kind != "=" or "==" not in f.expected:
        return None
    if f.keyword in ("minimize", "maximize") and f.index == 2:
        return f.says("an objective has no name", f"remove '{f.word(-1)} ='", -1, 0)
    if f.before_bracket == "NAME" and f.bracket == "(" and f.at(-2).kind in ("(", ","):
        fix = f"remove '{f.word(-1)} =', or write '==' to compare"
        return f.says("arguments are given by position", fix, -1, 0)
    return f.says("'=' defines, and '==' compares", "write '=='")


def _side_by_side(f: Failure) -> Diagnostic | None:
    if f.before not in OPERAND_ENDS or f.kind not in _OPERAND_STARTS or "*" not in f.expected:
        return None
    left, right = f.word(-1), f.word(0)
    touching = f.at(-1).span[2:] == f.at(0).span[:2]
    if f.at(0).span.line > f.at(-1).span.line and f.bracket == "(":
        return f.says(f"an operator, a comma or ')' is missing after '{left}'", "add it here", -1)
    if touching and f.before == "NUMBER" and (f.kind == "NUMBER" or right.startswith("_")):
        return f.says(f"'{left}{right}' is not a number", "write it like 1000, 0.25 or 1e-3", -1, 0)
    if right == "mod":
        return f.says("'mod' is a function", "write mod(a, b)")
    if right in KEYWORDS and f.at(1).kind == "NAME" and not f.open:
        return f.says("two statements share a line", f"start a new line before '{right}'")
    if right in ("to", "then", "elif", "where", "AND", "OR"):
        fixes = {
            "to": "write a..b",
            "where": "define names with 'let'",
            "AND": "write 'and'",
            "OR": "write 'or'",
        }
        return f.says(f"unexpected '{right}'", fixes.get(right, "write 'a if condition else b'"))
    if not touching and f.bracket in ("[", "{"):
        fix = f"write '{left}, {right}', or '{left}*{right}' for a product"
        return f.says("entries are separated by commas", fix, -1, 0)
    if right == "dt" and any(token.text == "integral" for token in f.tokens):
        fix = "leave out 'dt'; integral(…) is over time already"
    elif f.before in CLOSERS:
        fix = "put '*' between them for a product"
    elif f.before == f.kind == "NAME":
        fix = f"write '{left}*{right}' for a product, or '{left}({right})' for a function"
    else:
        fix = f"write '{left}*{'(…)' if right == '(' else right}'"
    return f.says(f"an operator is missing between '{left}' and '{right}'", fix, -1, 0)


def _misplaced_word(f: Failure) -> Diagnostic | None:
    if "else" in f.expected and f.kind in CLOSERS | {"", ",", "for", "during"} and (step := _open_if(f)):
        return f.says(
            "this 'if' has no 'else'", "write 'a if condition else b'; a filter comes after 'for'", step
        )
    if f.kind == "if" and "NUMBER" in f.expected:
        return f.says("the value comes before its 'if'", "write 'a if condition else b'")
    if f.kind == "not" and "NUMBER" in f.expected:
        return f.says(f"'not' binds more loosely than '{f.word(-1)}'", "put it in parentheses: (not …)")
    if f.kind == "for" and f.open and f.before in OPERAND_ENDS:
        return f.says(
            "a 'for' must be alone in its brackets", "write [f(i) for i in 1..n] or sum(f(i) for …)"
        )
    if (
        f.kind in ("for", "during")
        and f.before in OPERAND_ENDS
        and "" in f.expected
        and f.keyword is not None
    ):
        fix = "only dynamics, noise, let, require, guess and domain end with 'for … if … during …'"
        return f.says(f"'{f.kind}' is not allowed here", fix)
    if f.kind == f.at(-2).kind == "..":
        return f.says("a range has no step", "write a..b, or linspace(a, b, n)")
    if f.kind == "=" and "for" in f.passed and f.expected == {"in"}:
        return f.says("a loop is written with 'in'", "write 'for i in 1..n'")
    return None


def _open_if(f: Failure) -> int:
    """The step back to the last `if` in the same brackets, if no `else` follows it; otherwise 0."""
    depth = 0
    for step in range(-1, f.open[-1] if f.open else -f.index, -1):
        kind = f.at(step).kind
        depth += (kind in CLOSERS) - (kind in CLOSER_OF)
        if depth == 0 and kind in ("if", "else"):
            return step if kind == "if" else 0
    return 0


def _example(f: Failure) -> str:
    return (
        "write a value such as 2*pi or [1, 2]"
        if f.keyword is None
        else f"for example: {_EXAMPLES[f.keyword]}"
    )


def _unexpected(f: Failure) -> Diagnostic:
    if not f.kind and f.before in JOINS_NEXT_LINE - KEYWORDS:
        return f.says(f"nothing follows this '{f.word(-1)}'", "finish the statement, or remove it", -1)
    found = f"'{f.word(0)}'" if f.kind else "the end of the line"
    if "NUMBER" in f.expected:
        fix = f"put one after the '{f.word(-1)}'" if f.kind and f.index else _example(f)
        return f.says(f"expected a value, found {found}", fix)
    wanted = sorted(
        {"NAME": "a name", "": "the end of the line"}.get(kind, f"'{kind}'") for kind in f.expected
    )
    if len(wanted) > 3:
        return f.says(f"unexpected {found}" if f.kind else "the statement is incomplete", _example(f))
    return f.says(f"expected {' or '.join(wanted)}, found {found}".replace("'''", "a prime"), _example(f))


# The first rule that recognises a failure explains it.
_RULES: tuple[Callable[[Failure], Diagnostic | None], ...] = (
    _wrong_keyword,
    _invalid_word,
    _foreign_symbol,
    _dynamics,
    _missing_keyword,
    _prime,
    _brackets,
    _declaration,
    _misplaced_word,
    _equals,
    _side_by_side,
)

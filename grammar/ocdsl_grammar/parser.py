"""Parses a file one statement at a time, so that a mistake costs only its own statement."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

import lark
from lark.lexer import Lexer

from ocdsl_grammar import build
from ocdsl_grammar.diagnostics import Diagnostic, Source, Span
from ocdsl_grammar.explain import explain
from ocdsl_grammar.failure import Failure
from ocdsl_grammar.limits import (
    MAX_BYTES,
    MAX_DIAGNOSTICS,
    MAX_NESTING,
    plainly_too_deep,
    too_deep,
    too_large,
)
from ocdsl_grammar.recovery import defined_names, finish, intended_keyword
from ocdsl_grammar.scanner import Scanner, Token
from ocdsl_grammar.tree import Broken, Expression, Statement

# No level of nesting holds this many unfinished symbols, so a deeper stack need not be read to its end.
_MAX_STACK = 40 * MAX_NESTING


@dataclass(frozen=True, slots=True)
class Parsed:
    """A file's statements and its syntax mistakes, both in the order of the file."""

    source: Source
    statements: tuple[Statement, ...]
    diagnostics: tuple[Diagnostic, ...]
    complete: bool = True  # false if a limit stopped the reading, so that statements are missing


def parse(text: str, name: str) -> Parsed:
    """Reads a problem. Never raises: a bad statement gives a diagnostic and a `Broken` node."""
    source, refusal = _source(text, name)
    if refusal:
        return Parsed(source, (), (refusal,), complete=False)
    scanner = Scanner(source.text, _terminals())
    statements: list[Statement] = []
    diagnostics: list[Diagnostic] = []
    while first := next(unread := scanner.tokens(), None):
        read: list[Token] = []
        try:
            statements += _run("statement", chain([first], unread), read)
        except (lark.UnexpectedToken, build.Mistake) as error:
            tokens = finish(scanner, read, unread)
            keyword = intended_keyword(tokens)
            span = Span(*first.span[:2], *tokens[-1].span[2:])
            statements.append(Broken(keyword, defined_names(tokens, keyword), span=span))
            if len(diagnostics) == MAX_DIAGNOSTICS:
                message = f"more than {MAX_DIAGNOSTICS} mistakes; the rest of the file was not read"
                diagnostics.append(Diagnostic(first.span, message, "mend those above first"))
                return Parsed(source, tuple(statements), tuple(diagnostics), complete=False)
            diagnostics.append(_diagnose(error, tokens, len(read), keyword))
    return Parsed(source, tuple(statements), tuple(diagnostics))


def parse_expression(text: str, name: str) -> tuple[Source, Expression | None, tuple[Diagnostic, ...]]:
    """Reads a lone value, such as one from the command line. It is None if there are diagnostics."""
    source, refusal = _source(text, name)
    if refusal:
        return source, None, (refusal,)
    unread = Scanner(source.text, _terminals()).tokens(statement=False)
    read: list[Token] = []
    try:
        return source, _run("expression", unread, read).node, ()
    except (lark.UnexpectedToken, build.Mistake) as error:
        if not read:
            return (
                source,
                None,
                (Diagnostic(Span(1, 1, 1, 2), "the value is missing", "write one, such as 1"),),
            )
        return source, None, (_diagnose(error, [*read, *islice(unread, 3)], len(read), None),)


def _source(text: str, name: str) -> tuple[Source, Diagnostic | None]:
    """The text as messages show it, and the limit that it breaks, if that is quick to see."""
    # Twice the limit is still too large once its line ends are shortened.
    text = text[: 2 * MAX_BYTES + 4].removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return Source(name, text[: MAX_BYTES + 100]), too_large(text) or plainly_too_deep(text)


def _run(rule: str, tokens: Iterator[Token], read: list[Token]) -> Any:
    """What `build` makes of `tokens` under `rule`. Each is added to `read` before the parser sees it."""
    parser = _grammar().parse_interactive(start=rule)
    stack = parser.parser_state.state_stack
    for token in tokens:
        read.append(token)
        parser.feed_token(cast(lark.Token, token))  # the parser looks only at `type`
        if len(stack) > _MAX_STACK:
            raise build.Mistake(too_deep(token.span))
    return parser.feed_token(lark.Token("$END", ""))


def _diagnose(
    error: lark.UnexpectedToken | build.Mistake, tokens: list[Token], read: int, keyword: str | None
) -> Diagnostic:
    if isinstance(error, build.Mistake):
        return error.diagnostic
    index = min(read if error.token.type == "$END" else read - 1, len(tokens))
    expected = frozenset(kind for kind, terminal in _terminals().items() if terminal in error.expected)
    return explain(Failure(tokens, index, expected, keyword))


class _NoLexer(Lexer):
    """Spares lark the making of a lexer, since tokens are fed to it."""

    def __init__(self, configuration: object) -> None:
        pass

    def lex(self, *_: object) -> Iterator[lark.Token]:
        return iter(())


@cache
def _grammar(*, strict: bool = False) -> lark.Lark:
    return lark.Lark(
        Path(__file__).with_name("oc.lark").read_text(encoding="utf-8"),
        parser="lalr",
        lexer=_NoLexer,
        start=["statement", "expression"],
        transformer=build,
        keep_all_tokens=True,
        maybe_placeholders=False,
        strict=strict,
    )


@cache
def _terminals() -> dict[str, str]:
    """The grammar's terminal for each kind of token; the empty kind is the statement's end."""
    literals = {terminal.pattern.value: terminal.name for terminal in _grammar().terminals}
    return literals | {"NAME": "NAME", "NUMBER": "NUMBER", "STRING": "STRING", "": "$END"}

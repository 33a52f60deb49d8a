"""After a mistake: where the broken statement ends, and what it was meant to define."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

from ocdsl_grammar.scanner import CLOSER_OF, CLOSERS, DECLARERS, KEYWORDS, RELATIONS, RESERVED, Scanner, Token

_DEFINERS = DECLARERS | {"param", "let", "time", "phase", "enum"}
_AFTER_A_NAME = RELATIONS | {"'", "=", "[", "/", "~", "in"}
_FOREIGN_KEYWORDS = {
    "minimize": ("min", "minimise", "cost", "objective"),
    "maximize": ("max", "maximise"),
    "require": ("subject", "st", "such", "constraint", "constraints", "assert"),
    "param": ("parameter", "parameters", "const", "constant"),
    "variable": ("var",),
    "control": ("input", "action"),
    "let": ("def", "function", "define"),
}

# Lines that are far likelier to start a statement than to go on with one.
_INDICES = r"(?:\[[^\n=]{0,200}\] *)?"
_STATEMENT = (
    rf"(?:{'|'.join(sorted(KEYWORDS))})[ \t]+(?!(?:{'|'.join(sorted(RESERVED))}|during)\b)\w"
    r"|(?:m(?:in|ax)imi[sz]e|require)\b"
    rf"|\w++ *{_INDICES}' *{_INDICES}=(?!=)"
    r"|next *\([^\n=]{0,200}=(?!=)"
)
_SDE = rf"d\w++ *{_INDICES}=(?!=)"
_TOKENS_TO_SKIP = 2000  # past these, a search by lines is quicker


def finish(scanner: Scanner, read: list[Token], unread: Iterator[Token]) -> list[Token]:
    """All the tokens of a statement that failed at the last one `read`; moves `scanner` past them.

    An unclosed bracket or a trailing operator runs on into the next statement, which is given back.
    """
    tokens = [*read, *islice(unread, _TOKENS_TO_SKIP)]
    failed_line = read[-1].span.line
    for index, (previous, token) in enumerate(pairwise(tokens), 1):
        starts_line = token.span.line > previous.span.line and token.span.line >= failed_line
        if starts_line and _starts_statement(scanner.code, tokens[0], previous, token):
            scanner.seek(token.offset)
            return tokens[:index]
    if next(unread, None):
        found = re.compile(rf"\n[ \t]*+(?:{_STATEMENT}|{_SDE})").search(scanner.code, scanner.offset)
        scanner.seek(found.start() if found else len(scanner.code))
    return tokens


def _starts_statement(code: str, first: Token, previous: Token, token: Token) -> bool:
    may_be_item = first.kind in KEYWORDS and previous.kind in (",", "(")  # `param a = 1,` then `drag = 2`
    return bool(re.compile(_STATEMENT if may_be_item else f"{_STATEMENT}|{_SDE}").match(code, token.offset))


def intended_keyword(tokens: list[Token]) -> str:
    """The keyword that a statement starts with, even if misspelt or borrowed; "" for dynamics."""
    from difflib import get_close_matches

    first, kinds = tokens[0], [token.kind for token in tokens[1:5]]
    if first.kind in KEYWORDS:
        return first.kind
    if first.kind != "NAME" or _AFTER_A_NAME.intersection(kinds[:1]):
        return ""
    word = first.text[:40].lower()
    if word == "s" and kinds[:3] == [".", "NAME", "."]:
        return "require"
    for keyword, foreign in _FOREIGN_KEYWORDS.items():
        if word in foreign:
            return keyword
    return next(iter(get_close_matches(word, sorted(KEYWORDS), n=1, cutoff=0.74)), "")


def defined_names(tokens: list[Token], keyword: str) -> tuple[str, ...]:
    """The name at the head of each item of a broken statement; for an enum, its labels too."""
    if keyword and keyword not in _DEFINERS:
        return ()
    body = tokens[1:] if keyword else tokens
    if keyword == "enum":
        return tuple(token.text for token in body if token.kind == "NAME")
    names, depth, at_head = [], 0, True
    for index, token in enumerate(body):
        if depth == 0 and token.kind in ("for", "during"):
            break
        if at_head and token.kind == "NAME":
            is_derivative = [after.text for after in body[index + 1 : index + 3]] == ["/", "dt"]
            names.append(token.text.removeprefix("d") if is_derivative else token.text)
            at_head = False
        elif token.kind in ("=", "~", "in"):
            at_head = False
        elif depth == 0 and token.kind in (",", ";"):
            at_head = True
        depth = max(0, depth + (token.kind in CLOSER_OF) - (token.kind in CLOSERS))
    return tuple(name for name in dict.fromkeys(names) if name)

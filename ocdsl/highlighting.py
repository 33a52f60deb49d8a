"""Colours for `.oc` files: one list of rules, as a Pygments lexer and as a TextMate grammar.

Pygments imports this whenever it looks through its plug-ins, so the words are listed here and not imported
from the parser. A test keeps them equal.
"""

import re
from typing import Any, ClassVar, NamedTuple

from pygments.lexer import RegexLexer, bygroups
from pygments.token import Whitespace, string_to_tokentype

BEFORE_NAME = "param let enum time state control variable noise unknown phase jump guess domain".split()
BEFORE_EXPRESSION = "require observe minimize maximize minimise maximise".split()
TWO_WORDS = ["stop when", "solve with"]
AFTER_OPERAND = "during until after at periodic reflecting".split()
RESERVED = "if else for in and or not".split()
CONSTANTS = "pi π inf ∞ free dt".split()
LAWS = "normal uniform bernoulli binomial poisson beta choice wiener".split()
FUNCTIONS = """
    sin cos tan asin acos atan atan2 sinh cosh tanh exp log sqrt abs sign floor ceil mod clip wrap
    sum prod min max any all norm dot cross transpose diag trace det inv solve eye zeros ones linspace length
    interp load next integral total average initial final at variance risk_sensitive kl
""".split()

_GAP, _OPERAND = r"[ \t]", r"[\w)\]}∞]"


class Rule(NamedTuple):
    token: str  # of Pygments
    scope: str  # of TextMate
    pattern: str  # for Python and Oniguruma alike, in three groups: a gap, what is coloured, and a gap


def _rule(token: str, scope: str, text: str, before: str = "", after: str = "") -> Rule:
    return Rule(token, scope, f"({before})({text})({after})")


def _any(words: list[str]) -> str:
    return "(?:" + "|".join(word.replace(" ", f"{_GAP}+") for word in words) + r")(?!\w)"


def _keyword(words: list[str], before: str, unless: str = "") -> Rule:
    """It takes the gap after it, so that the next word does not seem to follow an operand."""
    return _rule("Keyword", "keyword.control", _any(words) + unless, before, f"{_GAP}*")


_LINE = f"^{_GAP}*"
RULES = [
    _rule("Comment.Single", "comment.line.number-sign", "#.*"),
    # Few words are reserved: `time' = 1` is the equation of a state.
    _keyword(BEFORE_NAME, _LINE, rf"(?={_GAP}+[^\W\d]|{_GAP}*$)"),
    _keyword(BEFORE_EXPRESSION + TWO_WORDS, _LINE, f"(?!{_GAP}*['′’=])"),
    _keyword(AFTER_OPERAND, f"(?<={_OPERAND}){_GAP}+"),
    _keyword(["during"], _LINE, rf"(?={_GAP}+[^\W\d])"),
    _keyword(RESERVED, ""),
    _rule("Name.Builtin", "support.function", _any(FUNCTIONS + LAWS) + rf"(?={_GAP}*\()"),
    _rule("Name.Constant", "constant.language", _any(CONSTANTS)),
    _rule("Number", "constant.numeric", r"(?:[0-9]+(?:\.(?!\.)[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"),
    _rule("Name", "variable.other", r"\w+"),
    _rule("String", "string.quoted", rf"""["“][^"”\n]*["”]|(?<!{_OPERAND})'[^'\n]*'"""),
    _rule("Operator", "keyword.operator", r"\.\.|[-+*/@^<>=!~'′’−–×·⋅∗÷∼≤≥≠∈]"),
    _rule("Punctuation", "punctuation", r"[(){}\[\],]"),
]


def _for_pygments(rule: Rule) -> tuple[str, Any]:
    token = string_to_tokentype(rule.token)
    return rule.pattern, bygroups(Whitespace, token, Whitespace)  # type: ignore[no-untyped-call]


class OcLexer(RegexLexer):
    name = "ocdsl"
    aliases: ClassVar[list[str]] = ["oc", "ocdsl"]
    filenames: ClassVar[list[str]] = ["*.oc"]
    flags = re.MULTILINE
    tokens: ClassVar[dict[str, list[Any]]] = {
        "root": [*map(_for_pygments, RULES), (r"\n|[^\S\n]+", Whitespace)]
    }


def textmate_grammar() -> dict[str, Any]:
    """What `editors/vscode/oc.tmLanguage.json` holds."""
    patterns = [{"match": rule.pattern, "captures": {"2": {"name": f"{rule.scope}.oc"}}} for rule in RULES]
    return {"name": "ocdsl", "scopeName": "source.oc", "fileTypes": ["oc"], "patterns": patterns}

"""Text to tokens, a statement at a time. Line breaks and keywords get their meaning here."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ocdsl_grammar.diagnostics import Span

DECLARERS = frozenset({"state", "control", "variable", "noise", "unknown"})
BEFORE_EXPRESSION = frozenset({"require", "observe", "minimize", "maximize"})
KEYWORDS = DECLARERS | BEFORE_EXPRESSION | {
    "param", "let", "enum", "time", "phase", "jump", "stop", "guess", "domain", "solve",
}  # fmt: skip
RESERVED = frozenset({"if", "else", "for", "in", "and", "or", "not"})
RELATIONS = frozenset({"==", "!=", "<", "<=", ">", ">="})
CLOSER_OF = {"(": ")", "[": "]", "{": "}"}
CLOSERS = frozenset(CLOSER_OF.values())
OPERAND_ENDS = CLOSERS | {"NAME", "NUMBER", "STRING"}

# Two operands never stand side by side, so these are keywords after an operand and names elsewhere.
_AFTER_OPERAND = frozenset({"during", "until", "after", "at", "periodic", "reflecting"})
_SECOND_WORDS = {"stop": "when", "solve": "with"}
_JOINERS = RESERVED | RELATIONS | {"+", "-", "*", "/", "@", "^", "..", ",", "=", "~"}
_JOINS_PREVIOUS_LINE = _JOINERS | _AFTER_OPERAND
JOINS_NEXT_LINE = _JOINERS | BEFORE_EXPRESSION | {"during", "until", "after", "at", "when"}

# One character each, so that no column moves.
_TWINS = {"-": "−–", "*": "×·⋅∗", "/": "÷", "'": "′’‘", '"': "“”", "~": "∼", " ": "\u200b\ufeff"}
_SYMBOLS = {"**": "^", "≤": "<=", "≥": ">=", "≠": "!=", "∈": "in"}
_SPELLINGS = {"minimise": "minimize", "maximise": "maximize"}

_GAP = r"\s*+(?:\#[^\n]*+\s*+)*+"
_TOKEN = re.compile(
    _GAP
    + r"""(?:
        (?P<NUMBER> (?:[0-9]+(?:\.(?!\.)[0-9]*)? | \.[0-9]+) (?:[eE][-+]?[0-9]+)? )
      | (?P<word>   (?:\w+ | [^\x00-\x7f\s≤≥≠∈∞])++ | ∞ )
      | (?P<symbol> [<>=!]= | \*\* | \.\.+
                  | && | \|\| | // | /\* | =[<>] | <> | ~= | := | \.[*/^]  # from other languages
                  | . )
      | (?P<end>    \Z )
    )""",
    re.VERBOSE,
)
_STRING = re.compile(r""""[^"\n]*"|'[^'\n]*'""")
_CLOSER_AHEAD = re.compile(_GAP + r"[])}]")
_OPEN_BELOW = re.compile(r"\s*-\s*(?:inf|∞)\s*,")
_PARENTHESIS_AHEAD = re.compile(r"\s*\(")
_TARGET_AHEAD = re.compile(r"[^\S\n]*['=[]")
_ODE_AHEAD = re.compile(r"[^\S\n]*(?:\[(?:[^][\n]|\[[^][\n]*+\])*+\][^\S\n]*)?'\s*[=[]")
_NAME_USE_AHEAD = re.compile(r"[^\S\n]*['=[(]")


class Token(NamedTuple):
    """`kind` is NAME, NUMBER, STRING, a keyword or symbol in its plain spelling, or INVALID for a
    word that holds a character that no name may. `type` is the grammar's terminal for it."""

    type: str
    kind: str
    text: str
    span: Span
    offset: int


def plain(text: str) -> str:
    """`text` with pasted characters replaced by their ASCII twins."""
    for twin, pasted in _TWINS.items():
        for character in pasted:
            text = text.replace(character, twin)
    return text


def is_name(word: str) -> bool:
    """An identifier, which may also hold lowered digits: `x₁`."""
    return word.isidentifier() or re.sub("[₀-₉]+", "0", word).isidentifier()


class Scanner:
    """A cursor in a file. It rejects nothing: what is foreign becomes a token that fits no rule."""

    def __init__(self, text: str, terminals: Mapping[str, str]) -> None:
        self.text = text
        self.code = plain(text)
        self.offset = 0
        self._terminals = terminals
        self._line = 1
        self._line_start = 0

    def seek(self, offset: int) -> None:
        self._line += self.code.count("\n", self.offset, offset) - self.code.count("\n", offset, self.offset)
        self._line_start = self.code.rfind("\n", 0, offset) + 1
        self.offset = offset

    def tokens(self, *, statement: bool = True) -> Iterator[Token]:
        """The tokens of the next statement; or, for a lone expression, all that are left."""
        code = self.code
        first = previous = previous_text = ""
        brackets: list[bool] = []  # for each open one, whether it starts an interval
        while (match := _TOKEN.match(code, self.offset)) and (group := match.lastgroup or "end") != "end":
            start, end = match.span(group)
            new_line = code.find("\n", self.offset, start) >= 0
            if new_line:
                self.seek(start)
            may_end = new_line and statement and not brackets and previous not in JOINS_NEXT_LINE
            kind, text = group, match[group]

            if group == "word":
                kind, text = self._word(text, end, previous, may_end)
                if statement and kind == "NAME" and not brackets and previous in ("", ","):
                    kind = self._leading_word(text, end, first)
            elif group == "symbol":
                kind = text = _SYMBOLS.get(text, text)
                is_prime = kind == "'" and (previous in OPERAND_ENDS or previous == "'")
                if kind in "\"'" and not is_prime and (string := _STRING.match(code, start)):
                    end = string.end()
                    kind, text = "STRING", self.text[start:end]
            if may_end and previous and kind not in _JOINS_PREVIOUS_LINE:
                return
            self.offset = end

            # An interval may be open at an infinite end: `[0, inf)`, `(-inf, 0]`.
            if kind in CLOSER_OF:
                if kind == "(" and previous == "in" and _OPEN_BELOW.match(code, end):
                    kind = "["
                brackets.append(kind == "[" and previous == "in")
            elif kind in CLOSERS and brackets:
                if brackets.pop() and kind == ")" and previous_text == "inf":
                    kind = "]"
            elif kind == "," and brackets and previous in OPERAND_ENDS and _CLOSER_AHEAD.match(code, end):
                continue

            column = start - self._line_start + 1
            span = Span(self._line, column, self._line, column + end - start)
            yield Token(self._terminals.get(kind, "FOREIGN"), kind, text, span, start)
            first, previous, previous_text = first or kind, kind, text
        self.seek(len(code))

    def _word(self, word: str, end: int, previous: str, may_end: bool) -> tuple[str, str]:
        """The kind and the normal spelling of a word."""
        if not word.isascii():
            if word == "∞":
                return "NAME", "inf"
            if not is_name(word):
                return "INVALID", word
            return "NAME", unicodedata.normalize("NFC", word)
        if word in RESERVED or word == _SECOND_WORDS.get(previous):
            return word, word
        if word in _AFTER_OPERAND and previous in OPERAND_ENDS:
            starts_dynamics = may_end and _NAME_USE_AHEAD.match(self.code, end)
            return "NAME" if starts_dynamics else word, word
        return "NAME", word

    def _leading_word(self, word: str, end: int, first: str) -> str:
        """The kind of a word that starts a statement, or an item of one that starts with `first`."""
        if word == "next" and first not in KEYWORDS and _PARENTHESIS_AHEAD.match(self.code, end):
            return word
        keyword = _SPELLINGS.get(word, word)
        if first or keyword not in KEYWORDS:
            return "NAME"
        as_name = _ODE_AHEAD if keyword in BEFORE_EXPRESSION else _TARGET_AHEAD
        return "NAME" if as_name.match(self.code, end) else keyword

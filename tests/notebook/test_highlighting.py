"""The editors' colours follow the real scanner."""

import json
import re
from pathlib import Path

from pygments.lexers import get_lexer_for_filename
from pygments.token import Token

from ocdsl import highlighting
from ocdsl.model.build import laws, names
from ocdsl.model.build.functions import BUILT_IN
from ocdsl_grammar.scanner import Scanner

ROOT = Path(__file__).parents[2]
VSCODE = ROOT / "editors" / "vscode"
TRICKY = """
state time = 0, at = 1, phase in [0, 1] periodic = .5e3
time' = at*phase  # not a keyword, and not a 'string'
phase[1]' = 1 if not after else x[1..2]
x' = 1, y' = load('a # b.csv')
minimise at(1, x) − π×2
observe ys ~ normal(x, 1) at times
require x ≤ 1
    during climb
"""


def test_the_words_are_the_languages():
    rules = re.sub("//.*", "", (ROOT / "grammar" / "ocdsl_grammar" / "oc.lark").read_text("utf-8"))
    listed = [
        *highlighting.BEFORE_NAME,
        *highlighting.BEFORE_EXPRESSION,
        *highlighting.AFTER_OPERAND,
        *highlighting.RESERVED,
        *" ".join(highlighting.TWO_WORDS).split(),
    ]
    assert {*listed, "next"} == {*re.findall('"([a-z]+)"', rules), "minimise", "maximise"}
    assert set(highlighting.FUNCTIONS) == BUILT_IN.keys()
    assert set(highlighting.LAWS) == laws._LAWS.keys()
    assert set(highlighting.CONSTANTS) >= set(names.CONSTANTS)


def test_each_token_has_the_scanners_kind(problems):
    lexer = get_lexer_for_filename("spring.oc")  # through the entry point
    for text in (TRICKY, *(path.read_text("utf-8") for path in problems.glob("*.oc"))):
        colours = [kind for _, kind, part in lexer.get_tokens_unprocessed(text) for _ in part]
        assert len(colours) == len(text)
        assert Token.Error not in colours
        scanner = Scanner(text, {})
        while tokens := list(scanner.tokens()):
            for token in tokens:
                kind = {"NAME": "Name", "next": "Name", "NUMBER": "Number", "STRING": "String"}.get(
                    token.kind
                )
                kind = kind or ("Keyword" if token.kind.isalpha() else "Operator|Punctuation")
                assert re.search(kind, str(colours[token.offset])), token


def test_the_extension_holds_the_same_rules(golden):
    (grammar,) = json.loads((VSCODE / "package.json").read_text())["contributes"]["grammars"]
    made = highlighting.textmate_grammar()
    assert made["scopeName"] == grammar["scopeName"]
    golden(VSCODE / grammar["path"], json.dumps(made, indent=2, ensure_ascii=False) + "\n")

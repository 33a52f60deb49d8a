"""The `.oc` language: text to a syntax tree, with source spans and diagnostics."""

from ocdsl_grammar.diagnostics import Diagnostic, Source, Span
from ocdsl_grammar.limits import MAX_BYTES, MAX_NESTING, MAX_TREE_DEPTH
from ocdsl_grammar.parser import Parsed, parse, parse_expression
from ocdsl_grammar.printer import unparse

__all__ = [
    "MAX_BYTES",
    "MAX_NESTING",
    "MAX_TREE_DEPTH",
    "Diagnostic",
    "Parsed",
    "Source",
    "Span",
    "parse",
    "parse_expression",
    "unparse",
]

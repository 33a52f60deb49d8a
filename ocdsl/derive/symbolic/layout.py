"""Sections as plain text, LaTeX, Markdown and HTML."""

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from html import escape

from ocdsl.derive.symbolic.latex import Latex
from ocdsl.derive.symbolic.mathml import mathml
from ocdsl.derive.symbolic.names import GREEK
from ocdsl.derive.symbolic.page import Formula, Section, Words
from ocdsl.derive.symbolic.text import Text

_WIDTH = 100
_LATEX_WIDTH = 75  # in symbols, roughly
_SPECIAL = {
    **{c: f"\\{c}" for c in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "…": r"\dots{}",
    **{c: f"${symbol}$" for c, symbol in {"<": "<", ">": ">", "|": "|", "·": r"\cdot"}.items()},
    **{c: f"$\\{word}$" for c, word in GREEK.items()},
}


def text(sections: Sequence[Section], typeset: Text) -> str:
    parts = []
    for section in sections:
        lines = [section.title, "-" * len(section.title)]
        for block in section.blocks:
            if isinstance(block, Formula):
                first, *rest = _broken(_plain(block, typeset), _WIDTH - 6, len, deepest=2)
                lines += [f"  {first}", *(f"      {line}" for line in rest)]
            else:
                # A formula within a sentence stays on one line.
                whole = _sentence(block, str, lambda e: typeset.statement(e).replace(" ", "\0"))
                wrapped = textwrap.wrap(whole, _WIDTH, break_long_words=False, break_on_hyphens=False)
                lines += [line.replace("\0", " ") for line in wrapped]
        parts.append("\n".join(lines))
    return "\n\n".join(parts)


def latex(sections: Sequence[Section], typeset: Latex) -> str:
    parts = []
    for section in sections:
        parts.append(rf"\subsection*{{{_tex(section.title)}}}")
        for block in section.blocks:
            if isinstance(block, Formula):
                parts.append(rf"\[ {_display(block, typeset)} \]")
            else:
                parts.append(_inline(block, _tex, typeset))
        parts.append("")
    return "\n".join(parts).strip()


def markdown(sections: Sequence[Section], typeset: Latex) -> str:
    parts = []
    for section in sections:
        parts.append(f"### {_marked(section.title)}")
        for block in section.blocks:
            if isinstance(block, Formula):
                parts.append(f"$$\n{_display(block, typeset)}\n$$")
            else:
                parts.append(_inline(block, _marked, typeset))
    return "\n\n".join(parts)


def html(sections: Sequence[Section], typeset: Latex) -> str:
    """With MathML. A browser breaks no formula, so each line is one of its own."""

    def words(block: Words) -> str:
        return _sentence(block, escape, lambda e: mathml(typeset.statement(e)))

    parts = []
    for section in sections:
        parts.append(f"<h3>{escape(section.title)}</h3>")
        for block in section.blocks:
            if not isinstance(block, Formula):
                parts.append(f"<p>{words(block)}</p>")
                continue
            lines = [mathml(line, display=True) for line in _lines(block, typeset)]
            notes = [mathml(typeset.ranges(block.ranges))] if block.ranges else []
            notes += [words(block.remark)] if block.remark else []
            lines[-1] += "".join(f' <span class="remark">{note}</span>' for note in notes)
            parts.append('<div class="formula">' + "".join(f"<div>{line}</div>" for line in lines) + "</div>")
    return "\n".join(parts)


def gathered(sections: Sequence[Section], typeset: Latex) -> str:
    """One piece of mathematics, for a notebook's LaTeX view."""
    lines = []
    for section in sections:
        lines.append(rf"\textbf{{{_tex(section.title)}}}")
        for block in section.blocks:
            lines.append(_display(block, typeset) if isinstance(block, Formula) else _spoken(block, typeset))
    return (
        "$$\\begin{array}{l}\n"
        + " \\\\\n".join(rf"\displaystyle {line}" for line in lines)
        + "\n\\end{array}$$"
    )


def both(block: Words | Formula, plain: Text, typeset: Latex) -> dict[str, str]:
    if isinstance(block, Formula):
        return {"text": _plain(block, plain), "latex": _display(block, typeset)}
    return {"text": _sentence(block, str, plain.statement), "latex": _inline(block, _tex, typeset)}


def _sentence(words: Words, prose: Callable[[str], str], mathematics: Callable[..., str]) -> str:
    return "".join(prose(word) if isinstance(word, str) else mathematics(word) for word in words)


def _inline(words: Words, prose: Callable[[str], str], typeset: Latex) -> str:
    return _sentence(words, prose, lambda e: f"${typeset.statement(e)}$")


def _spoken(words: Words, typeset: Latex) -> str:
    """Words within mathematics."""
    return _sentence(words, lambda word: rf"\text{{{_tex(word)}}}", typeset.statement)


def _plain(formula: Formula, typeset: Text) -> str:
    parts = [",   ".join(map(typeset.statement, formula.statements))]
    parts += [f"for {typeset.ranges(formula.ranges)}"] if formula.ranges else []
    parts += [_sentence(formula.remark, str, typeset.statement)] if formula.remark else []
    return "   ".join(parts)


def _lines(formula: Formula, typeset: Latex) -> list[str]:
    body = r", \qquad ".join(map(typeset.statement, formula.statements))
    return list(_broken(body, _LATEX_WIDTH, _visible, deepest=0))


def _display(formula: Formula, typeset: Latex) -> str:
    lines = _lines(formula, typeset)
    notes = [typeset.ranges(formula.ranges)] * bool(formula.ranges) + [
        _spoken(formula.remark, typeset)
    ] * bool(formula.remark)
    for note in notes:
        if _visible(lines[-1]) + _visible(note) > _LATEX_WIDTH:
            lines.append(note)
        else:
            lines[-1] += rf" \qquad {note}"
    if len(lines) == 1:
        return lines[0]
    return r"\begin{aligned} & " + r" \\ & \quad ".join(lines) + r" \end{aligned}"


def _visible(source: str) -> int:
    return len(
        re.sub(
            r"\\(left|right|math\w+|text|frac|,)|[{}_^]",
            "",
            re.sub(r"\\(?!left|right|math|text|frac)[a-zA-Z]+", "x", source),
        )
    )


def _broken(line: str, width: int, length: Callable[[str], int], deepest: int) -> Iterator[str]:
    """Cut before a sign or a remark, outside as many brackets as possible."""
    depth, start, filled, last = 0, 0, 0, 0
    cuts: list[tuple[int, int]] = []  # in the line so far: depth and position
    for found in re.finditer(
        r"\\left\[|\\right\]|[({]|[)}]| (?=[+-] |if |else |for )|(?<=\),) |   (?=\S)|$", line
    ):
        mark, at = found.group(), found.start()
        if mark.strip():
            depth += 1 if mark[-1] in "({[" else -1
        elif depth <= deepest or not mark:
            filled, last = filled + length(line[last:at]), at
            if filled > width and cuts:
                # A shallow cut near the start would leave the line almost empty.
                _, cut = min(cuts, key=lambda c: (c[0] + 2 * (c[1] - start < (at - start) / 3), -c[1]))
                yield line[start:cut].strip()
                start, filled, cuts = cut, length(line[cut:at]), [c for c in cuts if c[1] > cut]
            cuts.append((depth - (len(mark) > 1), at))
    yield line[start:].strip()


def _tex(words: str) -> str:
    return "".join(_SPECIAL.get(c, c) for c in words)


def _marked(words: str) -> str:
    return re.sub(r"([\\`*_{}\[\]<>#|$~&!])", r"\\\1", words)

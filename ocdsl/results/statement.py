"""A problem as a paper would state it, in LaTeX. It is set from the syntax tree, so it reads as written."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ocdsl.derive.symbolic.latex import subscripted
from ocdsl.model.model import Distribution, Model
from ocdsl.model.recipe import Recipe, nodes_in
from ocdsl_grammar import parse_expression, tree, unparse
from ocdsl_grammar.printer import Level, level_of
from ocdsl_grammar.scanner import DECLARERS

_MOST_LINES, _MOST_NODES, _MOST_ENTRIES, _WIDTH = 24, 200, 36, 90  # the last in characters of the source
_OPERATORS = {"==": "=", "!=": r"\ne", "<": r"\lt", ">": r"\gt", "<=": r"\le", ">=": r"\ge", "in": r"\in"}
_FENCES = {
    "sqrt": (r"\sqrt{", "}"),
    "abs": (r"\left|", r"\right|"),
    "norm": (r"\left\|", r"\right\|"),
    "floor": (r"\left\lfloor ", r"\right\rfloor"),
    "ceil": (r"\left\lceil ", r"\right\rceil"),
}
_SIGNS = {
    "sum": r"\sum",
    "prod": r"\prod",
    "min": r"\min",
    "max": r"\max",
    "all": r"\bigwedge",
    "any": r"\bigvee",
}
_POSTFIX = {"transpose": r"\mathsf{T}", "inv": "-1"}
_NAMED = {"variance": "Var", "kl": "KL", "risk_sensitive": r"risk\_sensitive"}
_LITERAL = {c: f"\\{c}" for c in "#$%&_{} "}
_LITERAL |= {"\\": r"\backslash ", "^": r"\hat{}", "~": r"\sim ", "<": r"\lt ", ">": r"\gt "}
_GROUPS = {kind: f"{kind}s" for kind in DECLARERS} | {"let": "where"}
_ORDER = "minimize,maximize,subject to,observed,time,states,controls,variables,noises,unknowns,where,params"


def statement(recipe: Recipe, model: Model) -> str:
    """For MathJax and KaTeX alike. Hints to the solver are left out, and so is what is too long to read."""
    setter = _Setter(recipe, model)
    groups: dict[str, list[tree.Statement]] = {label: [] for label in _ORDER.split(",")}
    for written in recipe.parsed.statements:
        groups.get(_group(written), []).append(written)
    rows = [
        (rf"\text{{{label}}}" if k == 0 else "") + rf" & \displaystyle {line}"
        for label, members in groups.items()
        for k, line in enumerate(setter.lines(members, packed=label not in ("subject to", "where")))
    ]
    return "\\begin{array}{ll}\n" + " \\\\[1.5ex]\n".join(rows) + "\n\\end{array}"


def _group(written: tree.Statement) -> str:
    match written:
        case tree.Objective(sense):
            return sense
        case tree.Assignment(kind="ode" | "sde" | "step") | tree.Require() | tree.Stop() | tree.Jump():
            return "subject to"
        case tree.Declaration(kind) | tree.Assignment(kind):
            return _GROUPS.get(kind, "")
        case tree.Time() | tree.Phase():
            return "time"
        case tree.Function() | tree.Enum():
            return "where"
    return {tree.Param: "params", tree.Observe: "observed"}.get(type(written), "")


def _size(node: tree.Node) -> int:
    return sum(1 for _ in nodes_in([node]))


def _bracketed(text: str) -> str:
    return rf"\left({text}\right)"


class _Setter:
    def __init__(self, recipe: Recipe, model: Model) -> None:
        statements = recipe.parsed.statements
        self._model, self._given = model, recipe.overrides
        self._values = {param.symbol.name: param.value for param in model.params}
        self._functions = {s.name.id for s in statements if isinstance(s, tree.Function)}
        moving = (model.time.symbol, *model.x, *model.w) if not model.time.discrete else ()
        self._differentials = {f"d{symbol.name}" for symbol in moving} - {
            s.name.id
            for s in statements
            if isinstance(s, tree.Param | tree.Declaration)
            or (isinstance(s, tree.Assignment) and s.kind == "let")
        }
        self._time = subscripted(model.time.symbol.name, ())
        (horizon,) = (s.over for s in statements if isinstance(s, tree.Time))
        assert isinstance(horizon, tree.Range | tree.Array)
        ends = horizon.items if isinstance(horizon, tree.Array) else (horizon.first, horizon.last)
        self._start, self._end = (self(end) if _size(end) <= _MOST_NODES else r"\dots" for end in ends)
        if model.stop:
            self._end = subscripted(model.time.symbol.name, [r"\mathrm{end}"])

    def lines(self, members: Sequence[tree.Statement], *, packed: bool) -> Iterator[str]:
        rows: list[list[str]] = []
        room = 0
        for k, written in enumerate(members):
            size = len(unparse(written))
            if not packed or size > room:
                if len(rows) == _MOST_LINES:
                    rows.append([rf"\text{{and {len(members) - k} more}}"])
                    break
                rows.append([])
                room = _WIDTH
            rows[-1].append(self._statement(written, brief=_size(written) > _MOST_NODES))
            room -= size
        return (r", \qquad ".join(row) for row in rows)

    def _statement(self, written: tree.Statement, *, brief: bool) -> str:
        if isinstance(written, tree.Param):
            return self._param(written, brief=brief)
        if brief:
            return rf"\text{{see line {written.span.line}}}"
        match written:
            case tree.Objective(_, value):
                model = self._model
                drawn = any(isinstance(state.start, Distribution) for state in model.states)
                random = drawn or model.noises or model.unknowns
                return rf"\mathbb{{E}}\left[{self(value)}\right]" if random else self(value)
            case tree.Assignment(kind, name, indices, value, clause):
                return f"{self._target(kind, name, indices)} = {self(value)}{self._clause(clause)}"
            case tree.Declaration():
                return self._declaration(written)
            case tree.Require(condition, clause):
                return self(condition) + self._clause(clause)
            case tree.Stop(condition):
                return rf"\text{{stop when }} {self(condition)}"
            case tree.Jump(name, indices, value, after):
                return rf"{self._name(name, indices)} \gets {self(value)} \quad \text{{after }} {self(after)}"
            case tree.Time(name, over):
                return rf"{self(name)} \in {self._set(over)}"
            case tree.Phase(name, until):
                return self(name) + (rf" \text{{ until }} {self(until)}" if until else "")
            case tree.Function(name, parameters, value):
                return f"{self(name)}{_bracketed(self._listed(parameters))} = {self(value)}"
            case tree.Enum(name, labels):
                return rf"{self(name)} = \{{{self._listed(labels)}\}}"
            case tree.Observe(data, law, times):
                return rf"{self(data)} \sim {self(law)} \quad \text{{at }} {self(times)}"
        raise TypeError(f"cannot set a {type(written).__name__}")

    def _param(self, param: tree.Param, *, brief: bool) -> str:
        name, value = self(param.name), self._values[param.name.id]
        if not brief and param.name.id not in self._given:
            return f"{name} = {self(param.value)}"
        if not 0 < value.size <= _MOST_ENTRIES:
            return name + r" \in \mathbb{R}^{" + r" \times ".join(map(str, value.shape)) + "}"
        rounded = [float(f"{entry:.6g}") for entry in value.flat]
        text = str(np.reshape(rounded, value.shape).tolist())
        _, numbers, _ = parse_expression(re.sub(r"\.0\b", "", text), name)
        assert numbers is not None
        return f"{name} = {self(numbers)}"

    def _declaration(self, written: tree.Declaration) -> str:
        name, shape = self(written.name), r" \times ".join(self._at(Level.POWER, n) for n in written.shape)
        if written.clause.loops:  # a family of noises, whose brackets hold indices
            name, shape = self._name(written.name, written.shape), ""
        parts = []
        if written.set or shape:
            values = self._set(written.set) if written.set else r"\mathbb{R}"
            boundary = rf" \text{{ {written.boundary}}}" if written.boundary else ""
            parts.append(rf"{name} \in {values}" + (f"^{{{shape}}}" if shape else "") + boundary)
        start = f"{name}({self._start})" if written.keyword == "state" else name
        if written.law:
            parts.append(rf"{start} \sim {self(written.law)}")
        elif written.value:
            parts.append(f"{start} = {self(written.value)}")
        return (r", \; ".join(parts) or name) + self._clause(written.clause)

    def _target(self, kind: str, name: tree.Name, indices: Sequence[tree.Expression]) -> str:
        target = self._name(name, indices)
        if kind == "ode":
            return f"{{{target}}}'"
        return f"{target}({self._time}+1)" if kind == "step" else target

    def _clause(self, clause: tree.Clause) -> str:
        loops = self._loops(clause.loops, clause.condition)
        return (r" \quad \text{for } " + r", \; ".join(loops) if loops else "") + (
            rf" \quad \text{{during }} {self._listed(clause.phases)}" if clause.phases else ""
        )

    def _loops(self, loops: Sequence[tree.Loop], condition: tree.Expression | None) -> list[str]:
        ranges = [rf"{self(loop.name)} \in {self._set(loop.over)}" for loop in loops]
        return [*ranges, self(condition)] if condition else ranges

    def __call__(self, node: tree.Expression) -> str:
        match node:
            case tree.Number(text):
                mantissa, _, exponent = text.lower().partition("e")
                return rf"{mantissa} \times 10^{{{int(exponent)}}}" if exponent else text
            case tree.Text(value):
                return rf"\mathtt{{{''.join(_LITERAL.get(c, c) for c in value if c.isprintable())}}}"
            case tree.Name():
                return self._name(node, ())
            case tree.Unary("not", operand):
                return rf"\text{{not }} {self._at(Level.NOT, operand)}"
            case tree.Unary(_, operand):
                return f"-{self._at(Level.POWER, operand)}"
            case tree.Chain() if level_of(node) == Level.PRODUCT:
                return self._product(node)
            case tree.Chain(operands, operators) | tree.Comparison(operands, operators):
                pieces = [self._at(level_of(node) + 1, operands[0])]
                for operator, operand in zip(operators, operands[1:], strict=True):
                    text = self._set(operand) if operator == "in" else self._at(level_of(node) + 1, operand)
                    signed = operator in "+-" and text.startswith("-")
                    word = rf"\text{{ {operator} }}" if operator.isalpha() else operator
                    pieces += [_OPERATORS.get(operator, word), _bracketed(text) if signed else text]
                return " ".join(pieces)
            case tree.Power(base, exponent):
                return f"{{{self._at(Level.ATOM, base)}}}^{{{self(exponent)}}}"
            case tree.Range(first, last):
                return rf"\left\{{{self(first)}, \dots, {self(last)}\right\}}"
            case tree.Conditional():
                return self._cases(node)
            case tree.Array(items):
                rows = [item.items if isinstance(item, tree.Array) else [item] for item in items]
                if not any(isinstance(item, tree.Array) for item in items):
                    return rf"\left[{self._listed(items)}\right]"
                body = r" \\ {} ".join(" & ".join(map(self, row)) for row in rows)
                return rf"\begin{{bmatrix}} {body} \end{{bmatrix}}"
            case tree.Set(items):
                return rf"\left\{{{self._listed(items)}\right\}}"
            case tree.Subscript(tree.Name() as name, indices):
                return self._name(name, indices)
            case tree.Subscript(array, indices):
                return f"{{{self._at(Level.ATOM, array)}}}_{{{self._listed(indices)}}}"
            case tree.Comprehension(term, loops, condition):
                below = r", \; ".join(self._loops(loops, condition))
                return rf"{{\left[{self(term)}\right]}}_{{{below}}}"
            case tree.Call():
                return self._call(node)
        raise TypeError(f"cannot set a {type(node).__name__}")

    def _name(self, name: tree.Name, indices: Sequence[tree.Expression]) -> str:
        at = [self(index) for index in indices]
        if name.id in self._differentials:
            return r"\mathrm{d}" + r"\," * (len(name.id) > 2) + subscripted(name.id[1:], at)
        return r"\infty" if name.id == "inf" and not at else subscripted(name.id, at)

    def _listed(self, nodes: Iterable[tree.Expression]) -> str:
        return ", ".join(map(self, nodes))

    def _set(self, node: tree.Expression) -> str:
        if isinstance(node, tree.Array):  # an interval, whose ends may be arrays
            return rf"\left[{self._listed(node.items)}\right]"
        return self._at(Level.RANGE, node)

    def _at(self, level: int, node: tree.Expression) -> str:
        """`node` where only what binds at `level` or tighter needs no brackets."""
        scientific = isinstance(node, tree.Number) and "e" in node.text.lower()
        own = Level.PRODUCT if self._is_open(node) else Level.POWER if scientific else level_of(node)
        return self(node) if own >= level or isinstance(node, tree.Conditional) else _bracketed(self(node))

    def _is_open(self, node: tree.Expression) -> bool:
        """Whether it is set as a sign that would take in the factors after it."""
        if not isinstance(node, tree.Call) or node.function.id in self._functions:
            return False
        family = any(isinstance(a, tree.Comprehension) and not a.bracketed for a in node.arguments)
        return family or node.function.id in ("integral", "total")

    def _product(self, chain: tree.Chain) -> str:
        first = chain.operands[0]
        text = self(first) if chain.operators[0] == "/" else self._at(Level.SIGN, first)
        for k, (operator, factor) in enumerate(zip(chain.operators, chain.operands[1:], strict=True), 1):
            if operator == "/":
                text = rf"\frac{{{text}}}{{{self(factor)}}}"
                continue
            bare = self._is_open(factor) and k == len(chain.operators)
            piece = self(factor) if bare else self._at(Level.POWER, factor)
            text += (r" \cdot " if operator == "@" or re.match(r"[{]*[\d.]", piece) else r" \, ") + piece
        return text

    def _cases(self, node: tree.Expression) -> str:
        lines = []
        while isinstance(node, tree.Conditional):
            lines.append(rf"{self(node.then)} & \text{{if }} {self(node.condition)} \\ {{}} ")
            node = node.otherwise
        return (
            rf"\left.\begin{{cases}} {''.join(lines)}{self(node)} & \text{{otherwise}} \end{{cases}}\right\}}"
        )

    def _call(self, call: tree.Call) -> str:
        name, time = call.function.id, self._time
        built_in = "" if name in self._functions else name
        match built_in, call.arguments:
            case "integral", (rate,):
                body = self._at(Level.PRODUCT, rate)
                return rf"\int_{{{self._start}}}^{{{self._end}}} {body} \, \mathrm{{d}}{time}"
            case "total", (rate,):
                last = self._end if self._end == r"\infty" else f"{self._end}-1"
                return rf"\sum_{{{time}={self._start}}}^{{{last}}} {self._at(Level.PRODUCT, rate)}"
            case "initial" | "final", (value,):
                return self._when(value, self._start if name == "initial" else self._end)
            case "next", (value,):
                return self._when(value, f"{time}+1")
            case "at", (when, value):
                return self._when(value, self(when))
            case sign, (tree.Comprehension(term, loops, condition, False),) if sign in _SIGNS:
                below = r" \\ {} ".join(self._loops(loops, condition))
                return rf"{_SIGNS[sign]}_{{\substack{{{below}}}}} {self._at(Level.PRODUCT, term)}"
            case fence, (value,) if fence in _FENCES:
                return self(value).join(_FENCES[fence])
            case postfix, (value,) if postfix in _POSTFIX:
                return f"{{{self._at(Level.ATOM, value)}}}^{{{_POSTFIX[postfix]}}}"
        head = rf"\operatorname{{{_NAMED.get(name, name)}}}" if built_in else self(call.function)
        return head + r"\!" + _bracketed(self._listed(call.arguments))

    def _when(self, value: tree.Expression, when: str) -> str:
        if isinstance(value, tree.Name) and value.id == self._model.time.symbol.name:
            return _bracketed(when) if " " in when or "+" in when else when
        if isinstance(value, tree.Name | tree.Subscript):
            return f"{self(value)}({when})"
        return rf"{{\left.{self._at(Level.POWER, value)}\right|}}_{{{self._time}={when}}}"

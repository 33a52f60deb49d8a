"""A routine's statements, as nested expressions with readable names. A subclass gives the syntax."""

import re
import textwrap
import unicodedata
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import ClassVar, NamedTuple

from ocdsl_codegen.kernel import Variable
from ocdsl_codegen.targets.standalone.routine import EFFECTS, Call, Parameter, Routine
from ocdsl_codegen.values import BOOL, Region, Type, Value

CHOICE, EITHER, BOTH, NOT, COMPARISON, SHIFT, SUM, PRODUCT, SIGN, ATOM = range(10)
WIDTH = 110
_LONGEST = 60  # characters of an expression that is still written inside another
_BINARY = {"add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT), "div": ("/", PRODUCT)}
_BINARY |= {"lt": ("<", COMPARISON), "le": ("<=", COMPARISON), "shr": (">>", SHIFT)}
_BINARY |= {"eq": ("==", COMPARISON), "ne": ("!=", COMPARISON)}


class Text(NamedTuple):
    code: str
    rank: int = ATOM
    fleeting: bool = False  # whether it reads what a statement may change

    def within(self, rank: int) -> str:
        return self.code if self.rank >= rank else f"({self.code})"


def ascii_name(text: str, otherwise: str) -> str:
    """Letters, digits and single underscores, from a letter on. Greek letters are spelt out."""

    def spelt(letter: str) -> str:
        words = unicodedata.name(letter, "").lower().replace("lamda", "lambda").split()
        return words[-1] if words[:1] == ["greek"] else "" if unicodedata.combining(letter) else letter

    name = "_".join(re.findall("[A-Za-z0-9]+", "".join(map(spelt, unicodedata.normalize("NFKD", text)))))
    return name if name[:1].isalpha() else f"{otherwise}_{name}".rstrip("_")


def harmless(text: str) -> str:
    """Text that cannot end, or reach beyond, a docstring or a comment."""
    text = "".join(c if c.isprintable() else " " for c in text).replace("\\", "/").replace('"', "'")
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text)


def wrapped(text: str, indent: str = "", hanging: str = "") -> list[str]:
    """Broken only at spaces."""
    return textwrap.wrap(
        text,
        WIDTH - 4,
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )


def listed(head: str, items: Iterable[str], tail: str) -> list[str]:
    """Broken only between the items."""
    lines = [head]
    for item in items:
        if len(lines[-1]) + len(item) > WIDTH - 4:
            lines[-1:] = [lines[-1].rstrip(), "    "]
        lines[-1] += item + ", "
    return [*lines[:-1], lines[-1].rstrip() + tail]


def indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


class Statements(ABC):
    WORDS: ClassVar[Mapping[str, str]]  # for not, break, a present array, and what follows a label

    def __init__(self, routine: Routine, reserved: Collection[str]) -> None:
        self.routine, self.live = routine, routine.live()
        self._taken = {*reserved, *(p.name for p in routine.parameters)}
        self._counts: dict[str, int] = defaultdict(int)
        self._texts: dict[Value, Text] = {}
        self._variables: dict[Variable, str] = {}
        self._users: dict[Value, list[Value]] = defaultdict(list)
        for operation in self.live:
            for arg in operation.args:
                self._users[arg].append(operation)

    def lines(self, region: Region | None = None) -> list[str]:
        lines: list[str] = []
        waiting: list[Value] = []  # to be written inside their one user
        for o in (region or self.routine.body).operations:
            if o not in self.live or o.op == "index":
                continue
            waiting = [w for w in waiting if w not in o.args]
            if o.op in EFFECTS:
                lines += [self._named(w) for w in waiting if self._texts[w].fleeting]
                waiting = []
                lines += self._effect(o)
                continue
            args = [self._text(arg) for arg in o.args]
            fleeting = o.op == "get" or (o.op == "load" and o.detail.kind != "input")
            text = self._expression(o, args)._replace(fleeting=fleeting or any(a.fleeting for a in args))
            self._texts[o], (user, *others) = text, self._users[o]
            if o.op == "argument":
                continue
            apart = others or user.region is not o.region or user.op == "loop"
            if apart or o in self.routine.labels or len(text.code) > _LONGEST:
                lines.append(self._named(o))
            else:
                waiting.append(o)
        return lines

    def _text(self, value: Value) -> Text:
        if value.op != "constant":
            return self._texts[value]
        code = self.literal(value.detail.item(), value.type)
        return Text(code, SIGN if code.startswith("-") else ATOM)

    def _fresh(self, owner: Value | Variable, stem: str) -> str:
        label = self.routine.labels.get(owner)
        name = ascii_name(label, stem)[:40] + self.WORDS["after a label"] if label else ""
        stem = name or stem
        while not name or name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}{self._counts[stem]}"
        self._taken.add(name)
        return name

    def _named(self, o: Value) -> str:
        name, code = self._fresh(o, "v"), self._texts[o].code
        self._texts[o] = Text(name)
        return self.assignment(name, code, o.type)

    def _effect(self, o: Value) -> list[str]:
        args = [self._text(arg) for arg in o.args]
        match o.op:
            case "store":
                return [self.assignment(f"{self.array(o.detail)}[{args[0].code}]", args[1].code, None)]
            case "set":
                new = o.detail not in self._variables
                if new:
                    self._variables[o.detail] = self._fresh(o.detail, "w")
                return [self.assignment(self._variables[o.detail], args[0].code, o.type if new else None)]
            case "loop":
                index = self._texts[o.detail.operations[0]] = Text(self._fresh(o, "i"))
                return self.loop(index.code, args[0], self.lines(o.detail))
            case "when":
                return self.branch(args[0].code, self.lines(o.detail))
            case "exit":
                return self.branch(args[0].code, [self.WORDS["break"]])
            case "require":
                return self.branch(self._not(args[0]).code, [self.failure(o.detail)])
        return self.call(o.detail, [arg.code for arg in args])

    def _not(self, condition: Text) -> Text:
        return Text(self.WORDS["not"] + condition.within(ATOM), NOT)

    def _expression(self, o: Value, args: list[Text]) -> Text:
        match o.op:
            case "argument":
                return Text(o.detail.name)
            case "get":
                return Text(self._variables[o.detail])
            case "load":
                return Text(f"{self.array(o.detail)}[{args[0].code}]")
            case "present":
                return Text(self.WORDS["present"].format(o.detail.name), COMPARISON)
            case "neg":
                return Text("-" + args[0].within(ATOM), SIGN)
            case "select":
                return self.choice(*args)
            case "cast":
                return self.cast(args[0], o.type)
            case "xor" if o.args[1].op == "constant":
                return self._not(args[0])
            case "and" | "or" if o.type == BOOL:
                return self.logic(o.op, *args)
            case "library" | "abs" | "sqrt" | "floor" | "ceil":
                return Text(f"{self.function(o.detail or o.op)}({', '.join(arg.code for arg in args)})")
        sign, rank = _BINARY[o.op]
        if o.op == "add" and o.args[1].op == "constant" and o.args[1].detail < 0:
            sign, args[1] = "-", Text(args[1].code[1:])
        left, right = (rank, rank + 1) if rank in (SUM, PRODUCT) else (ATOM if rank == SHIFT else SUM,) * 2
        return Text(f"{args[0].within(left)} {sign} {args[1].within(right)}", rank)

    @abstractmethod
    def literal(self, number: float, type: Type) -> str: ...

    @abstractmethod
    def array(self, array: Parameter) -> str: ...

    @abstractmethod
    def choice(self, *args: Text) -> Text: ...

    @abstractmethod
    def logic(self, op: str, *args: Text) -> Text: ...

    @abstractmethod
    def cast(self, value: Text, type: Type) -> Text: ...

    @abstractmethod
    def function(self, name: str) -> str: ...

    @abstractmethod
    def assignment(self, target: str, code: str, declared: Type | None) -> str: ...

    @abstractmethod
    def loop(self, index: str, count: Text, body: list[str]) -> list[str]: ...

    @abstractmethod
    def branch(self, condition: str, body: list[str]) -> list[str]: ...

    @abstractmethod
    def failure(self, message: str) -> str: ...

    @abstractmethod
    def call(self, call: Call, numbers: list[str]) -> list[str]:
        """The first of the numbers is the count of tasks."""

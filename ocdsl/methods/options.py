"""A method's options, from the values that a file, the command line or Python gives."""

import dataclasses
import math
import numbers
import typing
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from ocdsl.methods.method import Method
from ocdsl.model.errors import suggestion

_WORDS = {"true": True, "false": False, "none": None}


class BadOption(Exception):
    def __init__(self, name: str, message: str, fix: str) -> None:
        super().__init__(f"{message}; {fix}")
        self.name, self.message, self.fix = name, message, fix


def describe(method: Method[Any]) -> str:
    lines = [f"{method.name}: for {method.summary}"]
    lines += _listed(method.options, "  ")
    if method.planning:
        lines += ["  as a controller:", *_listed(method.planning.options, "    ")]
    return "\n".join(lines)


def _listed(options: type[Any], indent: str) -> Iterator[str]:
    for field in dataclasses.fields(options):
        default = "" if field.default is None else f" [default: {field.default}]"
        yield f"{indent}{field.name.removesuffix('_'):<11} {field.metadata['help']}{default}"


def takes(method: Method[Any], option: str) -> bool:
    return any(option in (f.name, f.name.removesuffix("_")) for f in dataclasses.fields(method.options))


def read_options(method: Method[Any], given: Mapping[str, Any]) -> Any:
    """A name that Python reserves, such as `lambda`, is also known with an underscore after it."""
    fields = {field.name.removesuffix("_"): field for field in dataclasses.fields(method.options)}
    spelled = {field.name: name for name, field in fields.items()}
    types = typing.get_type_hints(method.options)
    values = {}
    for written, value in given.items():
        name = spelled.get(written, written)
        if name not in fields:
            listing = f"it takes {', '.join(fields)}" if fields else "it takes none"
            raise BadOption(
                name, f"'{method.name}' has no option '{name}'", suggestion(name, fields, listing)
            )
        values[name] = _converted(name, value, types[fields[name].name])
        least, above = fields[name].metadata["least"], fields[name].metadata["above"]
        if isinstance(values[name], numbers.Real):
            if least is not None and values[name] < least:
                raise BadOption(
                    name, f"the option '{name}' cannot be {values[name]:g}", f"give at least {least:g}"
                )
            if above is not None and values[name] <= above:
                raise BadOption(
                    name, f"the option '{name}' cannot be {values[name]:g}", f"give more than {above:g}"
                )
    return method.options(**{fields[name].name: value for name, value in values.items()})


def _converted(name: str, value: Any, wanted: Any) -> Any:
    kinds = [wanted] if typing.get_origin(wanted) is Literal else typing.get_args(wanted) or [wanted]
    words = [word for kind in kinds if typing.get_origin(kind) is Literal for word in typing.get_args(kind)]
    if Any in kinds or (isinstance(value, str) and (value in words or str in kinds)):
        return value
    plain = _WORDS.get(value.lower(), _number(value)) if isinstance(value, str) else value
    if type(plain) in kinds and (plain is None or isinstance(plain, bool)):
        return plain
    if isinstance(plain, numbers.Real) and not isinstance(plain, bool) and math.isfinite(plain):
        if int in kinds and plain == math.floor(plain):
            return math.floor(plain)
        if float in kinds:
            return float(plain)
    phrases = [phrase for kind, phrase in _PHRASES.items() if kind in kinds] + words
    raise BadOption(name, f"the option '{name}' cannot be {value!r}", f"give {' or '.join(phrases)}")


_PHRASES = {int: "a whole number", float: "a number", bool: "true or false"}


def _number(text: str) -> float | str:
    """`1e6` and `10^6` alike."""
    base, caret, exponent = text.replace("**", "^").partition("^")
    try:
        return math.pow(float(base), float(exponent)) if caret else float(text)
    except (ValueError, OverflowError):
        return text

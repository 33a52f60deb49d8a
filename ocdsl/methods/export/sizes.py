"""Which params went into the model as numbers, because they set a size, an index or a range."""

from collections import defaultdict

from ocdsl.model.model import Model
from ocdsl.model.recipe import formative_parts, names_in, nodes_in
from ocdsl_grammar import parse, tree


def sizing(model: Model) -> set[str]:
    """Their names, and those of all that goes into them."""
    statements = parse(model.source.text, model.source.name).statements
    functions = {s.name.id: s for s in statements if isinstance(s, tree.Function)}
    moving = {q.name for q in (model.time.symbol, *model.x, *model.u, *model.w)}
    moving |= {name for name, value in model.lets.items() if not value.constant}
    found: set[str] = set()
    sources: dict[str, set[str]] = defaultdict(set)
    for node in nodes_in(statements):
        for part in _whole_numbers(node):
            found |= names if moving.isdisjoint(names := names_in([part])) else set()
        if isinstance(node, tree.Param | tree.Function | tree.Assignment):
            sources[node.name.id] |= names_in([node.value])
        elif isinstance(node, tree.Call) and node.function.id in functions:
            for name, argument in zip(functions[node.function.id].parameters, node.arguments, strict=False):
                sources[name.id] |= names_in([argument])
    while more := {name for used in found for name in sources[used]} - found:
        found |= more
    return found


def _whole_numbers(node: object) -> list[object]:
    if isinstance(node, tree.Declaration):
        return list(node.shape)
    lengths = isinstance(node, tree.Call) and node.function.id not in ("at", "interp")
    return (
        list(formative_parts(node))
        if lengths or isinstance(node, tree.Subscript | tree.Assignment | tree.Range)
        else []
    )

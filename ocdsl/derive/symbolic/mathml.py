"""LaTeX as MathML, which a browser sets with no script and no network."""

import html
import re
from itertools import pairwise
from xml.etree import ElementTree

_BEFORE_A_SIGN = frozenset("=<>≤≥≠,([{")


def mathml(latex: str, *, display: bool = False) -> str:
    """Whatever `latex` holds, its characters come out as text, and never as markup."""
    from latex2mathml.converter import convert_to_element

    # The converter would print the height of a row's gap.
    root = convert_to_element(
        re.sub(r"\\\\\[[\w.]+\]", r"\\\\", latex), display="block" if display else "inline"
    )
    root.attrib = {"displaystyle": "true"} if display else {}
    for element in root.iter():
        # It writes characters as entities, and marks an upright letter in no other way.
        text = html.unescape(element.text or "")
        if element.tag == "mi" and text != element.text and text.isascii():
            element.set("mathvariant", "normal")
        if element.tag == "mo" and text.isalpha():  # a function's name
            element.attrib |= {"lspace": "0", "rspace": "0.1em"}
        element.text = text
        for before, sign in pairwise(element):
            if html.unescape(sign.text or "") == "−" and html.unescape(before.text or "") in _BEFORE_A_SIGN:
                sign.set("form", "prefix")
    return ElementTree.tostring(root, encoding="unicode", method="html")

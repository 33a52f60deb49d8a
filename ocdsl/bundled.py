"""The problems that ship with ocdsl."""

import re
from pathlib import Path


def examples() -> dict[str, Path]:
    """Each bundled problem's file, by name."""
    package = Path(__file__).parent
    # A wheel has them inside the package; a checkout has them beside it.
    folder = package / "problems" if (package / "problems").is_dir() else package.parent / "problems"
    return {path.stem: path for path in sorted(folder.glob("*.oc"))}


def title(path: Path) -> str:
    """The first line's comment, up to its credit or its first full stop."""
    comment = path.read_text("utf-8").partition("\n")[0].lstrip("# ")
    return re.split(r" \(|\. |\.$", comment)[0]

"""The problems that ship with ocdsl."""

from pathlib import Path


def examples() -> dict[str, Path]:
    """Each bundled problem's file, by name."""
    package = Path(__file__).parent
    # A wheel has them inside the package; a checkout has them beside it.
    folder = package / "problems" if (package / "problems").is_dir() else package.parent / "problems"
    return {path.stem: path for path in sorted(folder.glob("*.oc"))}

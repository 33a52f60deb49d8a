"""A result as a notebook shows it: its summary, and then its plot."""

import base64
from pathlib import Path
from tempfile import TemporaryDirectory

from ocdsl.model.errors import ProblemError
from ocdsl.results.text import Result, summarize


def display(result: Result) -> str:
    """HTML that needs no network, and in which a file's text stays text."""
    return summarize(result).html() + _picture(result)


def _picture(result: Result) -> str:
    # Drawn to a file, since a figure of pyplot's would be shown a second time when the cell ends.
    with TemporaryDirectory() as folder:
        path = Path(folder, "plot.png")
        try:
            inches = result.plot(path).get_figwidth()
        except ProblemError:  # there is nothing to draw
            return ""
        data = base64.b64encode(path.read_bytes()).decode()
    style = f"width: {inches:.1f}in; max-width: 100%; background: white"
    return f'<img alt="A plot of the result" style="{style}" src="data:image/png;base64,{data}">'

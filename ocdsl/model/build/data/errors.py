"""What is raised for a data file that cannot be read, or can be read in two ways."""

from collections.abc import Sequence

from ocdsl.model.errors import suggestion


class BadData(Exception):
    def __init__(self, message: str, fix: str) -> None:
        super().__init__(message)
        self.message, self.fix = message, fix


def no_column(file: str, column: str, names: Sequence[str]) -> BadData:
    listing = f"its columns are {', '.join(names[:20])}" if names else "its columns have no names"
    return BadData(f"'{file}' has no column '{column}'", suggestion(column, names, listing))

import os
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--update", action="store_true", help="rewrite the golden files")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep compiled kernels out of the user's cache."""
    os.environ["OCDSL_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="session")
def problems():
    return Path(__file__).parent.parent / "problems"


@pytest.fixture
def golden(request):
    """Compare text with a file that a reviewer has read; `pytest --update` rewrites the file."""

    def compare(path, text):
        if request.config.getoption("--update"):
            Path(path).write_text(text, encoding="utf-8")
        assert text == Path(path).read_text(encoding="utf-8")

    return compare

import gc
import os
from pathlib import Path

import pytest

# The workers fill the cores, and idle BLAS threads spin. A full collection walks all of sympy and numba.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(50_000, 20, 50)


def pytest_addoption(parser):
    parser.addoption("--update", action="store_true", help="rewrite the golden files")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep compiled kernels out of the user's cache, in one that the workers share."""
    own = tmp_path_factory.getbasetemp()
    os.environ["OCDSL_CACHE_DIR"] = str(
        (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "kernels"
    )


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

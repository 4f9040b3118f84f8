import contextlib

import pytest

from tests.notebook.kernel import Kernel


@pytest.fixture(scope="package")
def kernel():
    with contextlib.closing(Kernel()) as kernel:
        yield kernel


@pytest.fixture
def flag(fresh):
    return "--fresh" if fresh else ""

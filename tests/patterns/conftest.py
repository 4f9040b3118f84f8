import pytest


@pytest.fixture(params=[1, 2, 3, 4, 5])
def size(request):
    return request.param

import pytest

from tests.support.projects import BACK_ENDS, serve_on


@pytest.fixture(params=BACK_ENDS)
def back_end(request):
    return request.param


@pytest.fixture
def either_server(mur, back_end):
    return serve_on(mur, back_end)

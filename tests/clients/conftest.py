import socket

import pytest

from tests.clients.programs import NO_DOWNLOADS, PROGRAMS
from tests.clients.scripted import Model


@pytest.fixture
def model():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these by tests/clients/run.sh"
    scripted = Model()
    yield scripted
    scripted.close()


@pytest.fixture
def user(mur):
    """A scratch home folder, which the server and the CLIs take for the user's."""
    (home := mur.folder / "user").mkdir()
    mur.env |= {"HOME": str(home), **NO_DOWNLOADS}
    mur.configure(capsules={"opencode": {"capabilities": {"env": {"allow": list(NO_DOWNLOADS)}}}})
    return home


@pytest.fixture(params=PROGRAMS)
def cli(request, user, model):
    """Each CLI in turn, logged in with a made-up key and pointed at the model."""
    program = PROGRAMS[request.param]
    program.set_up(user, model.url)
    return program

import pytest


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=[pytest.param("namespaces", marks=pytest.mark.needs("sandbox")), "landlock"])
def backend(request, mur):
    """Name it before `server`, which then starts with that back end."""
    mur.configure(host=mur._settings.get("host", {}) | {"sandbox": request.param})
    return request.param


@pytest.fixture
def user(mur):
    """A made-up home folder, for a server's $HOME. It holds $MUR_HOME, as a user's does."""
    (folder := mur.folder / "user").mkdir()
    mur.home = mur.home.rename(folder / ".mur")
    mur.env["MUR_HOME"] = str(mur.home)

    class User:
        home = folder

        def write(self, files):
            for name, text in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text)

    mur.env["HOME"] = str(folder)
    return User()

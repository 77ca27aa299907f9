import os

import pytest

from tests.support.network import Names, Proxy, Site


@pytest.fixture(autouse=True)
def no_proxy_of_the_users(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def names():
    on_loopback = ["one.test", "two.test", "a.one.test", "a.b.one.test", "done.test", "proxy.test"]
    return Names(dict.fromkeys(on_loopback, "127.0.0.1") | {"six.test": "::1", "127.0.0.1": "127.0.0.1"})


@pytest.fixture
def site(mur):
    return Site(mur.stack)


@pytest.fixture
def proxy(mur, names):
    return lambda *allow, **options: Proxy(mur, allow, names, **options)

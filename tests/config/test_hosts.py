import random
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
import yaml

from mur_mcp.config import hosts


@pytest.mark.parametrize(
    ("entry", "granted", "other"),
    [
        ("one.test", "https://ONE.test:8443/v1?x", "https://a.one.test/v1"),
        ("one.test:8443", "https://one.test:8443", "https://one.test"),
        ("https://one.test/", "https://one.test/v1", "http://one.test/v1"),
        ("http://localhost:11434", "http://localhost:11434/v1", "http://127.0.0.1:11434/v1"),
        ("[::1]:80", "http://[0::1]", "https://[::1]"),
        ("::1", "https://[::1]", "https://[::2]"),
        ("*.one.test:443", "https://a.b.one.test", "https://one.test"),
        ("*.0.1", "http://a.0.1", "http://127.0.0.1"),
        ("*:443", "https://one.test", "https://10.0.0.1"),
        ("bücher.test", "https://xn--bcher-kva.test", "https://bucher.test"),
    ],
)
def test_what_an_entry_grants(entry, granted, other):
    assert hosts.permits_url([entry], granted)
    assert not hosts.permits_url([entry], other)


def test_a_star_grants_a_local_model_and_other_stars_grant_nothing():
    assert hosts.permits_url(["*"], "http://127.0.0.1:11434/v1")
    assert not hosts.permits_url(["*/", "*.", "*:0", "one*", "*one.test", "*.*"], "https://one.test")


@pytest.mark.parametrize(
    "entry", ["", "a b", "one.test/path", "10.0.0.0/8", "ftp://a", "u@a", "a:x", "a:70000"]
)
def test_a_malformed_entry_is_told_the_forms(entry):
    with pytest.raises(ValueError, match=r"must be a host, \*.suffix or an address"):
        hosts.checked(entry)


def test_the_line_that_grants_is_yaml():
    denied = ["one.test:443", "[::1]:80"]
    assert yaml.safe_load(hosts.grant_line(denied)) == {"capabilities.network.allow": denied}


HOSTS = ["one.test", "a.one.test", "done.test", "test", "10.0.0.1", "93.184.216.34", "::1", "127.0.0.1"]
PIECES = [
    *"**..::/[]@%#? A\0ß",
    "one",
    "test",
    "a",
    "80",
    "443",
    "0",
    "::1",
    "10.0.0.1",
    "http://",
    "https://",
]


def fuzzed_entry(dice):
    if dice.random() < 0.5:
        return "".join(dice.choices(PIECES, k=dice.randint(1, 5)))
    host = dice.choice([*HOSTS, "*", "*.test", "*.one.test"])
    return hosts.authority(host, dice.choice([None, 80, 443]))


def fuzzed_list(dice):
    found = []
    for _ in range(dice.randint(1, 4)):
        with suppress(ValueError):
            found.append(hosts.checked(fuzzed_entry(dice)))
    return found


def test_fuzzed_lists_have_in_common_what_both_grant():
    dice, granted = random.Random(18), 0
    for _ in range(1500):
        first, second = fuzzed_list(dice), fuzzed_list(dice)
        both = hosts.common(first, second)
        if "*" in first or "*" in second:
            assert both in (tuple(first), tuple(second))
            assert ("*" in both) == ("*" in first and "*" in second)
            continue
        for host, port in ((host, port) for host in HOSTS for port in (80, 443)):
            expected = hosts.permits(first, host, port) and hosts.permits(second, host, port)
            assert hosts.permits(both, host, port) == expected, (first, second, host, port)
            granted += expected
    assert granted > 300


def test_fuzzed_entries_keep_their_first_meaning():
    """An entry was a host and a port as urlsplit reads them. It still loads, and grants that endpoint."""
    dice, loaded = random.Random(19), 0
    for entry in (fuzzed_entry(dice) for _ in range(6000)):
        try:
            url = urlsplit(entry if "://" in entry else f"//{entry}")
            port = url.port or {"http": 80, "https": 443}.get(url.scheme)
        except ValueError:
            continue
        plain = url.path in ("", "/") and not (url.query or url.username or " " in entry)
        if url.hostname and plain and url.scheme in ("", "http", "https"):
            loaded += 1
            assert hosts.pattern(entry).port == port
            if "*" not in url.hostname:
                assert hosts.permits_url([entry], f"{url.scheme or 'http'}://{url.netloc}"), entry
                assert not hosts.permits_url([entry], "http://elsewhere.test")
    assert loaded > 1000

"""The self-check, against real sandboxes that each get one thing wrong."""

from dataclasses import replace
from pathlib import Path

import pytest

from mur_mcp.config.capabilities import Filesystem, Network
from mur_mcp.sandbox.policy import Writable
from mur_mcp.sandbox.probe import self_check
from tests.support.sandboxes import sandboxes

pytestmark = pytest.mark.anyio


def granting(spec, **changes):
    return replace(spec, capabilities=spec.capabilities.model_copy(update=changes))


def outside_is_writable(spec):
    deny = spec.capabilities.filesystem.deny
    return granting(spec, filesystem=Filesystem(deny=deny, write=(str(Path(deny[0]).parent),)))


def folder_is_read_only(spec):
    return granting(spec, filesystem=spec.capabilities.filesystem.model_copy(update={"read_only": (".",)}))


FLAWS = {
    None: lambda spec: spec,
    "a job could connect to the host's loopback": lambda spec: granting(spec, network=Network(allow=("*",))),
    "a job could read a denied file": lambda spec: granting(spec, filesystem=Filesystem()),
    "a job could change a file outside its folders": outside_is_writable,
    "a job could change a read-only file": lambda spec: replace(spec, mounts=(Writable(spec.mounts[0].at),)),
    "a job could read another job's file, change another job's file": lambda spec: replace(
        spec, mounts=(*spec.mounts, Writable(spec.work.with_name("other")))
    ),
    "a job could not read a granted file": lambda spec: replace(spec, mounts=()),
    "a job could not write in its folder": folder_is_read_only,
}


@pytest.mark.needs("files", "signals", "network")
async def test_it_passes_a_sound_back_end_and_names_each_flaw(mur, backend):
    async with sandboxes(mur, backend) as made:
        enforcer = await made.host.enforcer()
        for number, (expected, flawed) in enumerate(FLAWS.items()):
            (scratch := mur.home / f"mcp/check-{number}").mkdir(parents=True)
            found = await self_check(lambda spec, by=flawed: made.host.sandbox(by(spec), enforcer), scratch)
            assert found == expected

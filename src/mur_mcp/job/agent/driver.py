"""Asking a model through a driver component.

The driver gets a stand-in for the key, and its requests pass the gateway. A driver may report a cut stream as
a whole reply, so we read a copy of each response, and judge it as we do those to our own clients.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

import anyio

from mur_mcp.config.capsule import Artifact
from mur_mcp.config.models import Model
from mur_mcp.errors import MurError
from mur_mcp.job.artifacts import Artifacts
from mur_mcp.models.client import draft_for
from mur_mcp.models.draft import CONTEXT_FULL, MOST_CHARS, Draft, StreamError
from mur_mcp.models.exchange import MALFORMED, OpaqueDraft, Silence, Trouble, exchange
from mur_mcp.models.prices import Usage
from mur_mcp.sandbox.network.gateway import Gateway
from mur_mcp.sandbox.network.passage import Passage
from mur_mcp.sandbox.network.scrubbing import stand_in
from mur_mcp.wasm.call import Addresser, Export


@dataclass
class _Response:
    """What the provider sent for one of the driver's requests."""

    draft: Draft
    trouble: Trouble | None = None
    judged: anyio.Event = field(default_factory=anyio.Event)


@dataclass
class _Witness:
    """Reads each response at the gateway, and breaks off one that has gone silent."""

    model: Model
    bounds: Silence
    responses: list[_Response] = field(default_factory=list)

    async def watch(self, passage: Passage) -> None:
        known = draft_for(passage.path, self.model) if passage.method == "POST" else None
        self.responses.append(response := _Response(known or OpaqueDraft(self.model, lambda _: None)))
        response.trouble = await exchange(passage.send, response.draft, self.bounds)
        if response.trouble and response.trouble.bound:
            passage.cut()
        response.judged.set()

    @property
    def readable(self) -> list[_Response]:
        """Those in a wire format that we know."""
        return [each for each in self.responses if not isinstance(each.draft, OpaqueDraft)]

    @property
    def last(self) -> _Response | None:
        """The one that the driver's answer rests on, since it may try again, or ask for other things too."""
        return next(reversed(self.readable or self.responses), None)


async def ask_driver(
    artifacts: Artifacts, driver: Artifact, draft: Draft, request: bytes, key: str | None, bounds: Silence
) -> Trouble | None:
    """Fills in `draft`. Returns what went wrong, unless the reply is whole."""
    witness = _Witness(draft.model.model_copy(update={"stream": True}), bounds)
    try:
        trouble = await _call(artifacts, driver, draft, request, key, witness)
    finally:
        # Also on a cancel: what the provider produced is billed.
        produced = [each.draft for each in witness.readable if each.draft.chars or each.draft.usage.input]
        if produced:
            draft.usage = sum((each.billed(len(request)) for each in produced), Usage())
    if last := witness.last:
        seen, reason = last.draft, last.draft.finish_reason or ""
        ending = "refusal" if seen.refused else seen.ENDINGS.get(reason)
        unfinished = None if last.judged.is_set() else Trouble("it was still sending")
        trouble = last.trouble or trouble or unfinished
        # A driver has no word for some of these, and may report them as errors.
        if short := not last.trouble and ending in ("max_tokens", "refusal"):
            trouble, draft.finish_reason = None, reason if reason in CONTEXT_FULL else ending
        if (trouble or short) and not draft.text:
            draft.add_text(seen.text)
    if trouble:
        draft.finish_reason = None
    draft.show()
    return trouble


async def _call(
    artifacts: Artifacts, driver: Artifact, draft: Draft, request: bytes, key: str | None, witness: _Witness
) -> Trouble | None:
    """The driver's own account of the reply."""
    model, inference = draft.model, artifacts.capsule.inference
    variables = {
        "MURMUR_INFERENCE_TRANSPORT": "http",
        "MURMUR_INFERENCE_DRIVER": driver.entry.name,
        "MURMUR_INFERENCE_ENDPOINT": (endpoint := (model.base_url or "").rstrip("/")),
        "MURMUR_INFERENCE_MODEL": model.model,
        "MURMUR_INFERENCE_DRIVER_CONFIG": json.dumps(driver.entry.config | inference.driver.config),
        "MURMUR_ARTIFACT_CONFIG": json.dumps(driver.entry.config),
    }
    secrets, headers = {}, {}
    if key:
        secrets[given := stand_in()] = key
        variables["MURMUR_INFERENCE_API_KEY"] = given
        if auth := driver.manifest.upstream_auth:
            headers[auth.header] = auth.value.replace("{key}", given)

    async def take_chunk(text: str) -> None:
        draft.feed({"text": text})
        if draft.chars > MOST_CHARS:
            raise MurError("E-RUN-001", f"{driver.name} streamed more than {MOST_CHARS} characters")

    key_headers = {name.lower() for name in headers} or None
    gateway = Gateway(endpoint, secrets, witness.watch, headers=headers, key_headers=key_headers)
    granted = await artifacts.grants_of(driver, gateway)

    @asynccontextmanager
    async def network() -> AsyncIterator[Addresser]:
        async with granted.network() as address:
            yield address
            # Our copy of a response may be a little behind the driver's.
            for response in witness.responses:
                await response.judged.wait()

    grants = replace(
        granted, env={**granted.env, **variables}, network=network, imports={"emit-chunk": take_chunk}
    )
    try:
        export = Export(driver.payload, driver.name, "driver")
        result = await artifacts.call(export, [{"data": request.decode()}], grants)
        if result["status"] != "passed":
            raise StreamError(result["summary"] or result["data"] or result["status"])
        draft.feed_whole(json.loads(result["data"]))
    except MurError as error:
        return Trouble(f"its driver failed: {error}", retry=False, reported=True)
    except StreamError as error:
        return replace(Trouble.in_stream(str(error)), why=f"its driver reported {error}", retry=False)
    except MALFORMED as error:
        return Trouble(f"its driver's answer is malformed ({error!r})", retry=False, reported=True)
    if draft.finish_reason not in draft.ENDINGS:
        return Trouble(f"its driver gave the stop_reason {draft.finish_reason}", retry=False, reported=True)
    return None

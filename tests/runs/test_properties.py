"""Properties that hold for any input, and bounds too long to wait for."""

import json
import math

import anyio
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from mur_mcp.config.home import Home
from mur_mcp.config.limits import Limits, Scope, resolve
from mur_mcp.config.models import Model
from mur_mcp.config.units import format_duration, parse_duration
from mur_mcp.job.machine import Clock
from mur_mcp.models.chat_api import ChatDraft
from mur_mcp.models.messages import ModelRequest
from mur_mcp.records.text import fenced
from mur_mcp.runs.request import JobRequest
from mur_mcp.runs.supervisor import open_supervisor
from tests.support.model import call

settings.register_profile("untimed", deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("untimed")

AMOUNTS = st.none() | st.integers(1, 10**6)
LIMITS = st.builds(Limits, deadline=AMOUNTS, stuck=AMOUNTS | st.just("off"), cost_usd=AMOUNTS)


@given(st.integers(1, 10**11))
def test_a_duration_reads_back_as_written(milliseconds):
    assert parse_duration(format_duration(milliseconds / 1000)) == pytest.approx(
        milliseconds / 1000, abs=1e-6
    )


@given(st.text("0123456789.smhd -e") | st.text() | st.floats())
def test_any_text_is_a_positive_duration_or_a_clear_refusal(text):
    try:
        assert 0 < parse_duration(text) < math.inf
    except ValueError as error:
        assert "duration" in str(error) or "must be" in str(error)


@given(st.tuples(LIMITS, LIMITS, LIMITS, LIMITS), st.booleans())
def test_per_key_the_nearest_scope_wins_and_nothing_adds_up(limits, attended):
    scopes = [
        Scope(source, each, source)
        for source, each in zip(("call", "agent", "fleet", "global"), limits, strict=True)
    ]
    bounds = resolve(scopes, default_deadline=1800, attended=attended)
    for key, default in {"deadline": None if attended else 1800, "stuck": 600, "cost_usd": None}.items():
        setters = [(scope.source, value) for scope in scopes if (value := getattr(scope.limits, key))]
        source, value = [*setters, ("default", default)][0]
        assert (getattr(bounds, key).source, getattr(bounds, key).value) == (
            source,
            None if value == "off" else value,
        )


@given(st.text(), st.lists(st.dictionaries(st.text(), st.text()), max_size=3), st.integers(1, 9), st.data())
def test_a_stream_assembles_the_same_however_it_is_split_and_never_early(text, calls, size, data):
    def pieces(whole):
        return [whole[start : start + size] for start in range(0, len(whole), size)]

    deltas = [{"content": piece} for piece in pieces(text)]
    for index, arguments in enumerate(calls):
        deltas.append({"tool_calls": [{"index": index, "id": f"c{index}", "function": {"name": "t"}}]})
        deltas += [
            {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}
            for piece in pieces(json.dumps(arguments))
        ]
    events = [{"choices": [{"delta": delta}]} for delta in deltas] + [
        {"choices": [{"finish_reason": "stop"}]}
    ]
    draft, cut = (
        ChatDraft(Model(provider="local", model="m"), lambda _: None),
        data.draw(st.integers(0, len(events) - 1)),
    )
    for event in events[:cut]:
        draft.feed(event)
    message, ending, _ = draft.conclude(ModelRequest("", (), ()))
    assert (ending, message.tool_calls) == ("interrupted", ())
    assert text.startswith(message.text)
    for event in events[cut:]:
        draft.feed(event)
    message = draft.conclude(ModelRequest("", (), ()))[0]
    assert (message.text, [each.arguments for each in message.tool_calls]) == (text, calls)


@given(st.text("`\n\r\x1b[0ma") | st.text())
def test_no_text_closes_its_fence(text):
    opening, *body, closing = fenced(text).split("\n")
    assert opening == closing
    assert not any(opening in line or "\x1b" in line for line in body)


def test_the_run_state_machine(server):
    tasks = {"true": "done", "false": "failed", "sleep 600": "running"}

    class Runs(RuleBasedStateMachine):
        run_id = None

        @precondition(lambda self: not self.run_id)
        @rule(chosen=st.lists(st.sampled_from(list(tasks)), min_size=1, max_size=4))
        def dispatch(self, chosen):
            self.run_id, self.natural = server.start(*chosen), [tasks[task] for task in chosen]
            self.expected = list(self.natural)

        @precondition(lambda self: self.run_id)
        @rule(job=st.none() | st.integers(0, 3), verb=st.sampled_from(["cancel", "resume"]))
        def act(self, job, verb):
            arguments = {"run_id": self.run_id} | ({} if job is None else {"job": job})
            named = [n for n in range(len(self.expected)) if job in (None, n)]
            before = {
                "cancel": ["running"],
                "resume": ["stopped"] if job is None else ["stopped", "done", "failed"],
            }[verb]
            moved = [n for n in named if self.expected[n] in before]
            assert server.raw(f"mur_job_{verb}", arguments).is_error == (
                not (named if verb == "cancel" else moved)
            )
            for n in moved:
                self.expected[n] = "stopped" if verb == "cancel" else self.natural[n]

        @invariant()
        def settles_as_expected(self):
            if self.run_id:
                state = next(
                    name for name in ("running", "failed", "stopped", "done") if name in self.expected
                )
                for _ in range(1000):
                    status = server.status(self.run_id, wait_seconds=0.01)
                    states = [job["state"] for job in sorted(status["jobs"], key=lambda job: job["job"])]
                    if (status["state"], states) == (state, self.expected):
                        break
                assert (status["state"], states) == (state, self.expected)
                assert ("settlement" in status) == (status["liveness"] == "n/a") == (state != "running")

        def teardown(self):
            if self.run_id:
                server.call("mur_job_cancel", run_id=self.run_id)

    limits = settings(
        max_examples=25, stateful_step_count=8, deadline=None, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(Runs, settings=limits)


class HurriedClock(Clock):
    RATE = 300

    def now(self):
        return super().now() * self.RATE

    def until(self, moment):
        return anyio.move_on_after((moment - self.now()) / self.RATE)


def cards_of(mur, jobs, clock=None):
    async def run():
        async with open_supervisor(Home(mur.home), "mcp", clock=clock) as supervisor:
            handle = await supervisor.dispatch(supervisor.request(), [JobRequest(*job, None) for job in jobs])
            return [job["settlement"] for job in (await supervisor.status(handle["run_id"], 60))["jobs"]]

    return anyio.run(run)


def test_the_default_bounds_bite_at_30_and_10_minutes(mur, model):
    model.script(call("read_file", path="f"))
    deadline, stuck = cards_of(
        mur, [("shell", "sleep 600"), (mur.agent(capabilities={}), "go")], HurriedClock()
    )
    assert deadline.endswith("raise it: mur-mcp limits shell --deadline 1h")
    assert stuck.endswith("raise it: mur-mcp limits agent --stuck 20m")


def test_the_iteration_ceiling_binds_above_any_max_turns(mur, model, monkeypatch):
    monkeypatch.setattr("mur_mcp.job.agent.loop.ITERATION_CEILING", 20)
    model.script(call("read_file", path="f"))
    (card,) = cards_of(mur, [(mur.agent(inference={"max_turns": 50}), "go")])
    assert card.startswith("⚠ stopped at iteration ceiling (20 iterations)")

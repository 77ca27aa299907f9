"""The state machine alone, under seeded random graphs and events."""

import random
from collections import Counter

import pytest

from mur_mcp.job.seam import Stop
from mur_mcp.runs.scheduling import state_machine as m
from mur_mcp.runs.scheduling.state_machine import (
    ENDED,
    TRANSITIONS,
    UNDER_WAY,
    UNSTARTED,
    Move,
    State,
    StateMachine,
)

CANCEL = Stop("cancelled", "")


def explain(reason, job, failed):
    return Stop(reason, str(job))


class World:
    """Plays the driver, and keeps its own account of each job from the instructions alone."""

    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.cap, self.retries = chance.randint(1, 4), chance.choice([0, 0, 2])
        self.fail_fast = chance.random() < 0.25
        order = chance.sample(range(count := chance.randint(1, 9)), count)
        self.jobs = {}
        for place, job in enumerate(order):
            after = chance.sample(order[:place], chance.randint(0, min(place, 3)))
            self.jobs[job] = m.Submission(job, after, chance.random() < 0.25, self.retries)
        self.machine = StateMachine(self.cap, explain, fail_fast=self.fail_fast)
        self.under_way, self.ready, self.asking, self.dismissed, self.told_to_stop = (set() for _ in range(5))
        self.outcome, self.failures, self.seen = {}, Counter(), Counter()
        self.halted = False
        self.send(m.Submitted(list(self.jobs.values())))

    def followers(self, job):
        return [each.job for each in self.jobs.values() if job in each.after]

    def lets_start(self, leader):
        if self.jobs[leader].service:
            return leader in self.ready - self.dismissed - self.told_to_stop
        return self.outcome.get(leader) == "done"

    def send(self, event):
        instructions = self.machine.handle(event)
        for each in instructions:
            self.seen[each.move] += 1
            self.obey(each, event)
        for each in instructions:
            self.check_afterwards(each)
        self.check()

    def obey(self, instruction, event):
        move, job, _ = instruction
        assert (job in self.under_way) != (move in (Move.START, Move.DROP))
        match move:
            case Move.START:
                assert not self.halted
                assert job not in self.outcome, "a job that had ended ran again unasked"
                assert all(map(self.lets_start, self.jobs[job].after)), "a follower started early"
                self.under_way.add(job)
                assert len(self.under_way - self.ready - self.dismissed) <= self.cap
            case Move.PASS | Move.FAIL | Move.CUT | Move.RETRY:
                if move is not Move.RETRY:
                    self.outcome[job] = event.state
                elif job not in self.dismissed:
                    self.failures[job] += 1
                    assert event.state == "failed"
                    assert self.failures[job] <= self.retries
                for group in (self.under_way, self.ready, self.asking, self.dismissed, self.told_to_stop):
                    group.discard(job)
            case Move.DROP:
                assert job not in self.outcome
                self.outcome[job] = "stopped"
            case Move.ANSWER:
                self.asking.remove(job)
            case _:
                groups = {Move.STOP: self.told_to_stop, Move.DISMISS: self.dismissed, Move.READY: self.ready}
                groups.get(move, self.asking).add(job)

    def check_afterwards(self, instruction):
        job = self.jobs[instruction.job]
        unneeded = (
            job.service and self.followers(job.job) and set(self.followers(job.job)) <= set(self.outcome)
        )
        if instruction.move is Move.DISMISS:
            assert unneeded, "a service was stopped under its followers"
        if instruction.move is Move.DROP and instruction.stop.reason == "skipped":
            assert unneeded or any(each in self.outcome and not self.lets_start(each) for each in job.after)
        if instruction.move is Move.FAIL and self.fail_fast:
            assert set(self.jobs) == set(self.outcome) | self.told_to_stop | self.dismissed

    def check(self):
        machine = self.machine
        for job in self.jobs:
            state = machine.state(job)
            assert state in (
                ENDED if job in self.outcome else UNDER_WAY if job in self.under_way else UNSTARTED
            )
            if state in UNSTARTED:
                assert (state is State.QUEUED) == all(map(self.lets_start, self.jobs[job].after))
            if state is State.SERVING and self.followers(job):
                assert not set(self.followers(job)) <= set(self.outcome), "a service outlived its followers"
        assert machine.finished == (len(self.outcome) == len(self.jobs))
        moving = (self.under_way - self.ready - self.asking) | self.dismissed | self.told_to_stop
        assert machine.finished or moving or machine.wants_slot or machine.standstill, "a deadlock"
        assert not (machine.standstill and moving)

    def step(self):
        chance, job = self.random, self.random.choice(list(self.jobs))
        roll = chance.random()
        if roll < 0.35:
            self.send(m.SlotGranted())
        elif roll < 0.38:
            self.send(m.Cancelled(job, CANCEL))
        elif roll < 0.385:
            self.halted = True
            self.send(m.Cancelled(None, CANCEL))
        elif roll < 0.44 and self.outcome:
            again = chance.sample(list(self.outcome), chance.randint(1, len(self.outcome)))
            for each in again:
                del self.outcome[each]
                self.failures[each] = 0
            self.send(m.Submitted([self.jobs[each] for each in again]))
        elif self.under_way:
            self.act(chance.choice(sorted(self.under_way)))

    def act(self, job):
        roll = self.random.random()
        if job in self.asking and roll < 0.8:
            self.send(m.Reported(job, Move.ANSWER))
        elif roll < 0.1:
            self.send(m.Reported(job, Move.ASK))
        elif self.jobs[job].service and job not in self.dismissed | self.told_to_stop:
            self.send(m.Reported(job, Move.READY) if roll < 0.9 else m.AttemptEnded(job, "failed", True))
        else:
            self.send(
                m.AttemptEnded(job, self.random.choice(["done"] * 6 + ["failed"] * 2 + ["stopped"]), True)
            )


def test_no_sequence_of_events_breaks_the_order_the_cap_or_a_services_life():
    seen = Counter()
    for seed in range(600):
        world = World(seed)
        try:
            for _ in range(60):
                world.step()
            world.send(m.Cancelled(None, CANCEL))
            for job in sorted(world.under_way):
                world.send(m.AttemptEnded(job, "stopped"))
            assert world.machine.finished
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        seen += world.seen
    assert min(seen[kind] for kind in Move if kind >= Move.START) > 20, seen


@pytest.mark.parametrize("stop", [m.Cancelled(0, CANCEL), m.Cancelled(None, CANCEL)])
@pytest.mark.parametrize("stop_first", [True, False])
def test_a_job_with_tries_left_is_stopped_whether_its_failure_or_the_stop_comes_first(stop, stop_first):
    machine = StateMachine(1, explain)
    machine.handle(m.Submitted([m.Submission(0, retries=1)]))
    machine.handle(m.SlotGranted())
    events = [m.AttemptEnded(0, "failed", True), stop][:: -1 if stop_first else 1]
    instructions = [each for event in events for each in machine.handle(event)]
    assert instructions[-2:] == [(Move.RETRY, 0, None), (Move.DROP, 0, CANCEL)]
    assert machine.state(0) is State.STOPPED


def test_every_state_is_reached_and_left():
    assert {state for state, _ in TRANSITIONS} == set(State)
    assert set(TRANSITIONS.values()) == set(State)


@pytest.mark.parametrize("needs_success", [True, False])
def test_a_failure_at_the_head_of_a_long_chain(needs_success):
    machine = StateMachine(8, explain, needs_success=needs_success)
    machine.handle(m.Submitted([m.Submission(job, [job - 1] if job else []) for job in range(10_000)]))
    machine.handle(m.SlotGranted())
    dropped = machine.handle(m.AttemptEnded(0, "failed"))[1:]
    assert dropped == [(Move.DROP, job, Stop("skipped", "0")) for job in range(1, 10_000) if needs_success]
    assert machine.wants_slot != needs_success

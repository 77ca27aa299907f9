"""The states of a job, and the one table of the moves between them."""

from enum import IntEnum, auto


class State(IntEnum):
    """Where a job is in its life. Status calls UNSTARTED `queued`, and UNDER_WAY `running` or `blocked`."""

    WAITING = auto()  # for the jobs that it follows
    QUEUED = auto()  # for a slot
    RUNNING = auto()
    BLOCKED = auto()  # on an answer
    SERVING = auto()  # a service that is ready; it holds no slot
    DISMISSED = auto()  # a service that nothing needs any more, on its way out
    STOPPING = auto()
    DONE = auto()
    FAILED = auto()
    STOPPED = auto()


class Trigger(IntEnum):
    """What moves a job."""

    SUBMIT = auto()
    RELEASE = auto()  # its leaders let it start
    HOLD = auto()  # one of them no longer does
    START = auto()
    ASK = auto()
    ANSWER = auto()
    READY = auto()
    DISMISS = auto()
    STOP = auto()
    RETRY = auto()
    PASS = auto()
    FAIL = auto()
    CUT = auto()  # its attempt ended at a bound or a stop


UNSTARTED = frozenset({State.WAITING, State.QUEUED})
ENDED = frozenset({State.DONE, State.FAILED, State.STOPPED})
UNDER_WAY = frozenset(State) - UNSTARTED - ENDED

_TABLE = (
    (ENDED, Trigger.SUBMIT, State.WAITING),
    ({State.WAITING}, Trigger.RELEASE, State.QUEUED),
    ({State.QUEUED}, Trigger.HOLD, State.WAITING),
    ({State.QUEUED}, Trigger.START, State.RUNNING),
    ({State.RUNNING}, Trigger.ASK, State.BLOCKED),
    ({State.BLOCKED}, Trigger.ANSWER, State.RUNNING),
    ({State.RUNNING}, Trigger.READY, State.SERVING),
    ({State.RUNNING, State.BLOCKED, State.SERVING}, Trigger.DISMISS, State.DISMISSED),
    (UNSTARTED, Trigger.STOP, State.STOPPED),
    (UNDER_WAY - {State.STOPPING}, Trigger.STOP, State.STOPPING),
    ({State.RUNNING, State.DISMISSED, State.STOPPING}, Trigger.RETRY, State.WAITING),
    (UNDER_WAY, Trigger.PASS, State.DONE),
    (UNDER_WAY, Trigger.FAIL, State.FAILED),
    (UNDER_WAY, Trigger.CUT, State.STOPPED),
)
# A trigger that is not listed for a state changes nothing there.
TRANSITIONS = {(state, trigger): after for states, trigger, after in _TABLE for state in states}

"""Decide when a call may go to a server, and whose fault its failure is. There is no clock and no I/O here."""

import math
import os
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardrun.errors import ServerError, UnavailableError
from shardrun.remote.concurrency_limit import ConcurrencyLimit
from shardrun.remote.quota import Quota
from shardrun.util.humanize import duration

_FIRST_PAUSE, _SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 0.05, 8.0
_TRIES_AMONG_OTHERS = 3


@dataclass(slots=True, eq=False)
class Call:
    """One request, from its first try until it has an answer or has failed for good."""

    request: Any
    began: float = 0.0
    beside: int = 0
    """How many others were in flight when its latest try began."""
    error: Exception | None = None
    """Its latest failure."""
    failures: int = 0
    proofs: int = 0
    """How many of its failures in a row were followed by a probe that passed."""
    first_failed_at: float = math.inf


class Step(NamedTuple):
    """What a failed call does next: it waits, and then probes `witness` if there is one, or else tries again."""

    wait: float = 0.0
    witness: "Gate | None" = None


class Gate:
    """The circuit breaker, the concurrency limit and the `Quota` of one server.

    A *refusal* (`UnavailableError`) is the server's doing. It lowers the limit and pauses every call. After `patience`
    seconds with no reply, the gate gives up by raising `UnavailableError`.

    A *fault* (`ServerError`) may be the item's. After three failures the call runs with no other in flight, and each
    further fault is followed by a *probe*: a request that a working server answers. Once `proofs` probes in a row
    have passed, the gate blames the item by raising `ServerError`.
    """

    def __init__(self, first: int, most: int, proofs: int = 2, least: int = 1, quota: Quota | None = None) -> None:
        self.quota = quota
        self.limit = ConcurrencyLimit(first, most, least)
        self.patience = float(os.environ.get("_SHARDRUN_PATIENCE", 300))  # tests cannot wait that long
        self.running: set[Call] = set()
        self.waiting = OrderedDict[Call, None]()
        self.paused_until = -math.inf
        self.silent_since = math.inf
        """When the first refusal since the latest reply came."""
        self.replied_since = -math.inf
        """When the latest request that got a reply began."""
        self._proofs = proofs
        self._pauses = 0
        self._suspects: dict[Call, None] = {}
        """The calls that must run alone, in their order. Until they are settled, no other starts."""

    def has_room(self, now: float) -> bool:
        """Whether a new call may `start` at once."""
        return not (self.waiting or self._suspects) and self._has_a_place(now)

    def join(self, call: Call, is_probe: bool = False) -> None:
        """Queue a call until `next_call` gives it. A probe goes to the front."""
        self.waiting[call] = None
        self.waiting.move_to_end(call, last=not is_probe)

    def next_call(self, now: float) -> Call | None:
        """Start and return the call whose turn has come, if any."""
        call = next(iter(self._suspects or self.waiting), None)
        if call is None or call not in self.waiting or not self._has_a_place(now):
            return None
        del self.waiting[call]
        self.start(call, now)
        return call

    def start(self, call: Call, now: float) -> None:
        call.began, call.beside = now, len(self.running)
        self.running.add(call)
        if self.quota:
            self.quota.prepay(call.request)

    def release(self, call: Call) -> None:
        """Free the place of a try or a probe that has ended or was cancelled. Do this before giving its outcome."""
        self.running.discard(call)
        self.waiting.pop(call, None)
        if self.quota:
            self.quota.refund(call.request)

    def forget(self, call: Call) -> None:
        """Stop keeping the others waiting for a call."""
        self._suspects.pop(call, None)

    def on_answer(self, call: Call, now: float) -> None:
        self.on_reply(call)
        self.limit.on_answer(now, call.began, call.beside)

    def on_reply(self, call: Call) -> None:
        """The server is there, whatever it has said of the item."""
        self.silent_since, self.replied_since = math.inf, max(self.replied_since, call.began)

    def on_failure(self, call: Call, error: Exception, now: float) -> Step:
        call.error, call.failures = error, call.failures + 1
        if isinstance(error, ServerError) and call in self._suspects:
            return Step(witness=self)
        call.proofs = 0
        self.forget(call)
        is_down = self.silent_since <= now and not isinstance(error, UnavailableError)
        if isinstance(error, UnavailableError):
            self._slow_down(call, now)
        if isinstance(error, ServerError) and (call.failures >= _TRIES_AMONG_OTHERS or is_down):
            self._suspects[call] = None
            return Step()
        return Step(backoff(call.failures))  # so that one which is always refused lets the others pass

    def on_probe(self, call: Call, witness: "Gate", error: Exception | None, now: float) -> Step:
        """`error` is the probe's own, or None if it has passed."""
        call.proofs = 0 if error else call.proofs + 1
        if call.proofs >= self._proofs:
            self.on_reply(call)
            raise ServerError(str(call.error))
        if isinstance(error, ServerError):  # the faults of the other calls say nothing about them either
            self._suspects.clear()
            error = UnavailableError(f"{str(error).rstrip('.')}. So it is with every request.")
        return self.on_failure(call, error, now) if error else Step()

    def _has_a_place(self, now: float) -> bool:
        """Whether any call may start. Every limit on the server's load belongs here."""
        is_free = now >= self.paused_until and len(self.running) < (1 if self._suspects else self.limit.calls)
        return is_free and not (self.quota and self.quota.lacks(now))

    def _slow_down(self, call: Call, now: float) -> None:
        if self.limit.has_recovered:
            self._pauses = 0
        self._pauses += now >= self.paused_until
        self.limit.on_refusal(now, len(self.running))
        self.silent_since = min(self.silent_since, now)
        pause = pause_for(call, self._pauses)
        if now + pause - self.silent_since > self.patience:
            raise self._outage(call, pause)
        self.paused_until = max(self.paused_until, now + pause)

    def _outage(self, call: Call, pause: float = 0.0) -> Exception:
        is_asked = pause > max(self.patience / 2, _LONGEST_PAUSE)
        waited = f"It asks to wait {duration(pause)}" if is_asked else f"Waited {duration(self.patience)}"
        return UnavailableError(f"{call.error}\n{waited}. Nothing was blamed, and the same command continues the job.")


def backoff(failures: int) -> float:
    """Return the seconds to wait after so many failures in a row."""
    return min(_LONGEST_PAUSE, _FIRST_PAUSE * 2.0 ** min(failures - 1, 16))


def pause_for(call: Call, refusals: int) -> float:
    """Return the seconds that the server asks for, or else the back-off."""
    asked: float | None = getattr(call.error, "retry_after", None)
    return backoff(refusals) if asked is None else max(_SHORTEST_PAUSE, asked)

"""The gate of a download host. A row is blamed only on evidence that other URLs can be fetched."""

from dataclasses import dataclass
from typing import Any

from shardrun.errors import ServerError, UnavailableError, UnprovenError
from shardrun.remote.gate import Call, Gate, Step, backoff, pause_for

AT_ONCE_PER_HOST = 16
_MANY = 20


@dataclass
class AllHosts:
    """What the hosts of one worker share."""

    latest: "Host | None" = None
    """The host that replied last."""


class Host(Gate):
    """A gate whose probe asks again for a URL that was answered. A call need not run alone before it is blamed.

    A URL that is still refused after a tenth of the patience, while probes pass, is blamed too.

    The job depends on a host that has replied `_MANY` times. Any other is waited for only a tenth of the patience.
    After that its rows are blamed, provided that another host shows that the network works.
    """

    def __init__(self, network: AllHosts) -> None:
        # A refusal only pauses it, since AIMD would leave a host that refuses at random just one download.
        super().__init__(AT_ONCE_PER_HOST, AT_ONCE_PER_HOST, least=AT_ONCE_PER_HOST)
        self.answered: Any = None
        """The latest request that got a reply."""
        self._network = network
        self._grace = self.patience / 10
        self._rows = self._replies = 0

    def join(self, call: Call, is_probe: bool = False) -> None:
        self._rows += not call.failures
        super().join(call, is_probe)

    def on_reply(self, call: Call) -> None:
        super().on_reply(call)
        self._replies, self.answered, self._network.latest = self._replies + 1, call.request, self

    def on_failure(self, call: Call, error: Exception, now: float) -> Step:
        call.error, call.failures, call.first_failed_at = error, call.failures + 1, min(call.first_failed_at, now)
        self.silent_since = min(self.silent_since, now)
        if isinstance(error, UnavailableError):
            if self._replies and (now - call.first_failed_at > self._grace or self._is_last_try(call, now)):
                self.start(call, now)  # the probe goes at once, while a limit on the rate would refuse any URL
                return Step(witness=self)
            call.proofs = 0
            return self._on_refusal(call, now)
        is_overdue = now - self.silent_since > self._grace
        if is_overdue and not self._network.latest:
            raise self._outage(call)
        witness = self if self._replies else None
        if self._replies < _MANY and (is_overdue or (not self._replies and self._rows < _MANY)):
            witness = self._network.latest
        if witness is None:
            call.proofs = 0
        return Step(min(backoff(call.failures), self._grace / 2), witness)

    def on_probe(self, call: Call, witness: Gate, error: Exception | None, now: float) -> Step:
        call.proofs = 0 if error else call.proofs + 1
        if isinstance(call.error, UnavailableError):
            return self._on_refusal(call, now)
        if error is None:
            Gate.on_reply(witness, call)  # without making this call's URL the one to probe with
        else:
            witness.silent_since = min(witness.silent_since, now)
        if now - max(self.silent_since, witness.silent_since) > self.patience:
            raise self._outage(call)
        if call.proofs >= self._proofs:
            raise ServerError(str(call.error))
        return Step()

    def _on_refusal(self, call: Call, now: float) -> Step:
        is_proven = call.proofs > self._proofs or (call.proofs and self._is_last_try(call, now))
        is_minor = self._replies < _MANY and self._network.latest not in (None, self)
        if is_proven or (is_minor and max(pause_for(call, 1), now - self.silent_since) > self._grace):
            raise ServerError(str(call.error))
        self._slow_down(call, now)
        return Step(min(backoff(call.failures), self._grace / 2))

    def _is_last_try(self, call: Call, now: float) -> bool:
        return now + pause_for(call, call.failures) - call.first_failed_at > self.patience

    def _outage(self, call: Call, pause: float = 0.0) -> Exception:
        if self._network.latest:
            return super()._outage(call, pause)
        return UnprovenError(f"{call.error} No other URL has answered either.")

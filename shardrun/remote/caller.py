"""Do what a gate says, on an event loop: wait for a turn, send, back off and probe."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

from shardrun.errors import ItemError, ServerError, UnavailableError
from shardrun.remote.gate import Call, Gate

_QUIET_FOR = 2.0
"""A failure that passes within so many seconds, with no pause, gets no warning."""


class NotSentError(ItemError):
    """A request is refused before anything is sent, which shows nothing about the server."""


@dataclass
class Caller:
    """Makes the calls of one event loop, through any number of gates."""

    send: Callable[[Any], Awaitable[Any]]
    """Sends a call's request."""
    probe: Callable[[Any, Any], Awaitable[Any]]
    """Probes a gate's server, on behalf of a request."""
    warn: Callable[[Call], None]
    """Tells the user that a call waits for its server."""
    _turns: dict[Call, asyncio.Event] = field(default_factory=dict)

    async def insist(self, gate: Gate, call: Call) -> Any:
        """Return the answer. Raise any error that is final, or else the gate's verdict."""
        try:
            while True:
                try:
                    answer = await self._in_turn(gate, call, self.send, is_probe=False)
                except (ServerError, UnavailableError) as error:
                    await self._recover(gate, call, error)
                except Exception as error:
                    if not isinstance(error, NotSentError):
                        gate.on_reply(call)
                    raise
                else:
                    gate.on_answer(call, monotonic())
                    return answer
        finally:
            gate.forget(call)

    async def _recover(self, gate: Gate, call: Call, error: Exception) -> None:
        wait, witness = gate.on_failure(call, error, failed_at := monotonic())
        if witness:
            if wait:
                await asyncio.sleep(wait)
            is_proven = witness.replied_since > failed_at  # a reply to a later request does as well as a probe
            wait, _ = gate.on_probe(call, witness, None if is_proven else await self._probe(witness, call), monotonic())
        if not call.proofs and (gate.paused_until > monotonic() or monotonic() - gate.silent_since > _QUIET_FOR):
            self.warn(call)
        await asyncio.sleep(wait)

    async def _probe(self, witness: Gate, call: Call) -> Exception | None:
        """Return the probe's failure. An `ItemError` is a reply, so with that it has passed."""
        with contextlib.suppress(ItemError):
            try:
                await self._in_turn(witness, call, partial(self.probe, witness), is_probe=True)
            except (ServerError, UnavailableError) as error:
                return error
        return None

    async def _in_turn(self, gate: Gate, call: Call, send: Callable[[Any], Awaitable[Any]], is_probe: bool) -> Any:
        try:
            if call not in gate.running:
                turn = self._turns[call] = asyncio.Event()
                gate.join(call, is_probe)
                self.admit(gate)
                await turn.wait()
            return await send(call.request)
        finally:
            self._turns.pop(call, None)
            gate.release(call)
            if gate.waiting:  # only once the gate has the outcome, which may pause it
                asyncio.get_running_loop().call_soon(self.admit, gate)

    def admit(self, gate: Gate) -> None:
        """Wake the calls whose turn has come."""
        while call := gate.next_call(at := monotonic()):
            self._turns[call].set()
        if gate.waiting and at < gate.paused_until:
            asyncio.get_running_loop().call_at(gate.paused_until, self.admit, gate)

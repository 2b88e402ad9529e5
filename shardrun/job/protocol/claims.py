"""Claim, take over and release items. A claim saves work; it protects no data."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardrun.job.protocol import layout
from shardrun.job.protocol.failures import Failure
from shardrun.job.protocol.heartbeat import RUNNER_ID
from shardrun.job.protocol.outputs import Outputs
from shardrun.job.protocol.peers import Peers
from shardrun.storage import RetryingStorage, split


class Claim(NamedTuple):
    item: str
    output: str
    number: int = 1
    """1 for the first owner, 2 after one takeover, and so on."""


@dataclass(frozen=True)
class Holder:
    """Who an item's highest placeholder names. Number 0 means that it has none; owner "" that it names no one."""

    number: int = 0
    owner: str = ""


class Claims:
    """One runner's claims. Threads may use it at once, for different items."""

    def __init__(self, storage: RetryingStorage, outputs: Outputs, peers: Peers, runner: str) -> None:
        self.held: dict[str, Claim] = {}
        self.collisions = 0
        self.leaves_over = 0
        """While a larger GPU lives, the GiB of ours: an item with that size mark is left to the other."""
        self._storage = storage
        self._outputs = outputs
        self._peers = peers
        self._runner = runner
        self._signature = f"{runner}\n".encode()
        self._closed = False
        self._busy: set[str] = set()
        self._quiet = threading.Event()
        self._released: set[str] = set()
        self._removing: dict[str, threading.Lock] = {}

    def acquire(self, item: str, output: str, previous: Holder | None = None) -> Claim | None:
        """Claim an item, as the owner after `previous` if one is given. Return None if it is held or settled."""
        claim = Claim(item, output, previous.number + 1 if previous else 1)
        self._busy.add(output)
        try:
            if self._closed:
                return None
            # Nothing is looked up before this create: NFS would remember "no such file", and spoil the second look.
            if self._storage.create(layout.placeholder(output, claim.number), self._signature, marker=True):
                self.held[output] = claim
                if self._second_look(claim, previous):
                    return claim
                self._remove_own(claim)
            self.collisions += 1
            return None
        finally:
            self._busy.discard(output)
            if self._closed and not self._busy:
                self._quiet.set()

    def _second_look(self, claim: Claim, previous: Holder | None) -> bool:
        # First, since we may be back for this item, and NFS would remember that it had no output.
        if claim.number > 1 and previous and not self._still_names(claim.output, previous):
            return False
        if claim.output in self._released:  # NFS would repeat the "no such file" from our earlier second look
            self._storage.raw.refresh(split(claim.output)[0])
        # The last holder may have published, or failed, and left since our listing.
        if self._outputs.exists(claim.output) or self._storage.exists(layout.failure_record(claim.output)):
            return False
        if self.leaves_over and self._storage.exists(layout.size_mark(claim.output, self.leaves_over)):
            return False
        return self._outputs.occupy(claim.output, taking_over=claim.number > 1)

    def _still_names(self, output: str, holder: Holder) -> bool:
        # A runner can release an item and then end, and someone else claim it, all between our two reads.
        return self._owner(layout.placeholder(output, holder.number)) == holder.owner

    def take_over(self, item: str, output: str, numbers: Sequence[int]) -> Claim | None:
        """Claim an item whose placeholders were listed as `numbers`, if the highest is stale. One taker wins."""
        holder = self.holder(output, numbers)
        if holder.number and not (self.is_gone(output, holder) and self._still_names(output, holder)):
            return None
        return self.acquire(item, output, holder)

    def holder(self, output: str, numbers: Sequence[int]) -> Holder:
        for number in sorted(numbers, reverse=True):
            owner = self._owner(layout.placeholder(output, number))
            if owner == self._runner and output not in self.held:  # a create whose reply was lost
                self._remove_own(Claim("", output, number))
            elif owner is not None:
                return Holder(number, owner)
        return Holder()

    def is_gone(self, output: str, holder: Holder) -> bool:
        if holder.owner:
            return holder.owner != self._runner and self._peers.is_gone(holder.owner)
        return self._peers.is_abandoned(layout.placeholder(output, holder.number))

    def _owner(self, placeholder: str) -> str | None:
        data = self._storage.peek(placeholder)
        owner = None if data is None else data.decode("ascii", "replace").strip()
        if owner is not None and not RUNNER_ID.fullmatch(owner):
            return ""
        self._peers.has_owner(placeholder)
        return owner

    def published(self, *claims: Claim) -> None:
        """Forget claims whose outputs are there. Publishing has removed their placeholders."""
        for claim in claims:
            self.held.pop(claim.output, None)

    def mark_size(self, claim: Claim, gib: int) -> None:
        self._storage.create(layout.size_mark(claim.output, gib), b"")

    def fail(self, claim: Claim, failure: Failure) -> None:
        record = layout.failure_record(claim.output)
        if failure.gpu_gib:
            self.mark_size(claim, failure.gpu_gib)
        self._storage.put(layout.draft(self._runner, claim.output), record, failure.encode())
        # If we were taken for dead, another runner may have made the output, and swept the folder for the last time.
        if self._outputs.exists(claim.output):
            self._storage.remove(record)
        self.release(claim)

    def release(self, claim: Claim) -> None:
        """Remove our placeholder. Those of earlier owners stay until the item has an output."""
        if self.held.get(claim.output) == claim:
            self._released.add(claim.output)
            self._outputs.vacate(claim.output)
            self._remove_own(claim)

    def release_all(self) -> None:
        """Release every claim, and make none from now on."""
        self._closed = True
        if self._busy:
            self._quiet.wait(0.5)
        self._storage.map(self.release, list(self.held.values()))

    def _remove_own(self, claim: Claim) -> None:
        key, raw = layout.placeholder(claim.output, claim.number), self._storage.raw

        def remove() -> None:
            # After a removal whose reply was lost, the name may already be another runner's.
            if raw.read(key) == self._signature:
                raw.remove(key)

        # `release_all` can overlap the claimer's own removal. Were both to read first, one could remove a new owner's.
        with self._removing.setdefault(key, threading.Lock()):
            self._storage.retry(remove)
        self._removing.pop(key, None)
        self.held.pop(claim.output, None)

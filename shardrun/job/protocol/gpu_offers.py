"""Which GPUs work on a job, so that an item which does not fit one can wait for a larger.

Offers are filed by size, so finding a larger GPU costs the same however many runners there are.
"""

from collections.abc import Callable

from shardrun.job.protocol import layout
from shardrun.job.protocol.completion import mark_incomplete
from shardrun.job.protocol.failures import Failure
from shardrun.job.protocol.peers import Peers
from shardrun.storage import RetryingStorage, join
from shardrun.util.logs import log


class GpuOffers:
    """Sizes are the GiB of a runner's largest worker, and 0 is an unknown size."""

    def __init__(
        self, storage: RetryingStorage, peers: Peers, runner: str, filter: str, own: Callable[[], int]
    ) -> None:
        """Only runners with the same `filter` count, since others may never select our items."""
        self.own = own
        self.larger, self.larger_runner = 0, ""
        """The largest offer that is above ours, and who makes it, as of the latest `look`."""
        self._storage, self._peers, self._runner, self._filter = storage, peers, runner, filter
        self._offered = 0
        self._watched = 1
        self._standing: dict[str, int] = {}
        """Failures whose records have been read, each with the size that is no reason to try it again."""

    def may_try(self, too_small: int, worker: int | None = None) -> bool:
        """Whether to claim an item that did not fit in `too_small`. Where no GPU is larger, it gets a last try."""
        worker = self.own() if worker is None else worker
        return worker > too_small or (worker >= self.own() and not self.larger)

    def take_back(self, output: str, marks: list[int]) -> bool:
        """Remove a failure record, as `retry` does, if it was for lack of memory and a live GPU has more."""
        largest, key = max(self.own(), self.larger), layout.failure_record(output)
        if min(marks) >= largest or self._standing.get(output) == largest:
            return False
        if (record := self._storage.peek(key)) is not None and not 0 < Failure.decode(record, output).gpu_gib < largest:
            self._standing[output] = largest
            return False
        log.info("Items that ran out of GPU memory are tried again, with %d GiB.", largest, extra={"once": True})
        mark_incomplete(self._storage)
        return self._storage.remove_if_allowed(key)

    def offer(self, size: int) -> None:
        if size != self._offered:
            if size:
                self._storage.create(join(self._folder(size), self._runner), b"")
            if self._offered:
                self._storage.remove(join(self._folder(self._offered), self._runner))
            self._offered = size

    def look(self, fresh: bool = False) -> None:
        """Make our offer, and look for a larger. The runner must have a heartbeat."""
        self.offer(own := self.own())
        names = (name.partition("-") for name in (self._storage.list(layout.GPUS, fresh).folders if own else ()))
        sizes = [int(size) for size, _, filter in names if filter == self._filter and size.isdecimal()]
        larger = (size for size in sorted(sizes, reverse=True) if size > own)
        living = ((size, runner) for size in larger if (runner := self._one_alive(size, fresh)))
        self.larger, self.larger_runner = next(living, (0, ""))

    def _one_alive(self, size: int, fresh: bool) -> str:
        """Watch one runner. While none is seen to beat, watch ever more, so that the dead time out together."""
        folder, known = self._folder(size), self.larger_runner
        if size == self.larger and self._storage.exists(join(folder, known)) and not self._peers.is_gone(known):
            if self._peers.known[known].has_beaten:
                return known
            self._watched *= 2
        silent: list[str] = []
        for runner in sorted(self._storage.list(folder, fresh).files):
            if self._peers.is_gone(runner):
                self._storage.remove_if_allowed(join(folder, runner))
            elif self._peers.known[runner].has_beaten:
                return runner
            elif len(silent := [*silent, runner]) >= self._watched:
                break
        return silent[0] if silent else ""

    def _folder(self, size: int) -> str:
        return f"{layout.GPUS}/{size}-{self._filter}"

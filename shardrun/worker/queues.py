"""The bounded queues between a worker's stages, and the forming of batches.

tickets ─▶ inbox ─▶ loaders ─▶ loaded, by shape ─▶ predict ─▶ results ─▶ savers
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable

from shardrun.worker.batch_size import Sizes
from shardrun.worker.work.base import Entry, Work

LINGER = 1.0
"""The longest that a loaded item waits for its batch to fill."""
MOST_AT_ONCE = 64
"""For a thread to take. As many results may wait, beside two batches."""
BRIEF_CALL = 0.0003
"""Threads take turns while each of their entries takes fewer seconds than this."""
_OVERDUE = 0.05
_GROUP = 32
_MOST_BYTES = 256 << 20
"""Of subjects that wait, loaded. A batch of large frames is cut short by this."""
_DEAR = 0.1
"""The result of a longer call is saved at once: the next call may hold the GIL, or crash."""


class Queues:
    """One lock guards it all. Each stage waits on a condition of its own, so that only the one needed is woken."""

    def __init__(self, sizes: Sizes, light: bool, spend: Callable[[str, float], None], linger: float = LINGER) -> None:
        """`light` says that a loaded item is only a path, so that any number may wait."""
        self.stopping = False
        self.loaders = 0
        self.predicting_since: float | None = None
        """When the current call began. None while predict waits."""
        self.ahead = 0
        """How many loaded entries may wait, if that is more than two batches."""
        self._on_news: Callable[[], object] | None = None
        self._sizes = sizes
        self._light = light
        self._linger = linger
        self._spend = spend
        self._lock = threading.Lock()
        self._to_load, self._to_predict, self._to_save, self._saved = (
            threading.Condition(self._lock) for _ in range(4)
        )
        self._inbox: deque[Work | Entry] = deque()
        self._loading = self._predicting = 0
        self._loaded: dict[Hashable, deque[Entry]] = {}
        self._loaded_count = self._loaded_bytes = 0
        self._results: deque[Entry] = deque()
        self._saving = 0
        self._idle_savers = 0

    @property
    def loaders_are_behind(self) -> bool:
        return bool(self._inbox) and self._room() > 0

    @property
    def savers_are_behind(self) -> bool:
        """Whether results are kept waiting, or keep `predict` waiting. A few that gather are cheaper to save."""
        with self._lock:
            overdue = bool(self._results) and time.monotonic() - self._results[0].queued_at > _OVERDUE
            return not self._idle_savers and (overdue or not self._has_room_for_results())

    @property
    def backlog(self) -> int:
        return len(self._inbox) + self._loaded_count

    @property
    def loaded_count(self) -> int:
        return self._loaded_count

    @property
    def awaited(self) -> str | None:
        """What `predict` waits for if it lacks work, by the names in `job.ops.bottleneck`."""
        if not self._has_room_for_results():
            return "wait_save"
        return "wait_load" if self._inbox or self._loading else None

    def add(self, tasks: Iterable[Work | Entry], first: bool = False) -> None:
        tasks = list(tasks)
        with self._lock:
            if first:
                self._inbox.extendleft(reversed(tasks))
            else:
                self._inbox.extend(tasks)
            self._to_load.notify(len(tasks))
            if not self._loading:
                self._to_predict.notify()  # it now waits for another reason

    def next_to_load(self, most: int) -> list[Work | Entry]:
        """Wait for something to load. Answer each task with `loaded`. An empty list means stop."""
        with self._lock:
            while not self.stopping and not self.loaders_are_behind:
                self._to_load.wait()
            count = 0 if self.stopping else min(most, self._room(), len(self._inbox))
            self._loading += count
            return [self._inbox.popleft() for _ in range(count)]

    def loaded(self, tasks: int, entries: list[Entry]) -> None:
        with self._lock:
            self._loading -= tasks
            self._loaded_count += len(entries)
            for entry in entries:
                self._loaded_bytes += entry.nbytes
                self._loaded.setdefault(entry if entry.unbatched else entry.shape, deque()).append(entry)
            if not self._more_is_coming() or (entries and self._loaded_count >= self._size(entries[-1])):
                self._wake_predict()
            if len(entries) < tasks:
                self._to_load.notify(tasks - len(entries))  # they left room

    def next_batch(self, wait: bool = True) -> list[Entry]:
        """Wait for a batch, noting what was being waited for. With `wait`, an empty list means stop."""
        with self._lock:
            while not self.stopping:
                now = time.monotonic()
                if self._has_room_for_results() and (batch := self._form_batch(now)):
                    self.predicting_since, self._predicting = now, len(batch)
                    if not self._light and self.loaders_are_behind:
                        self._to_load.notify(len(batch))
                    return batch
                self.predicting_since = None
                if not wait:
                    break
                cause = self.awaited or ("wait_save" if self._results or self._saving else None)
                self._to_predict.wait(0.05 if cause else None)
                if cause:
                    self._spend(cause, time.monotonic() - now)
            self.predicting_since = None
            return []

    def take(self, on_news: Callable[[], object]) -> Entry | None:
        """For batches of one, without waiting. If there is none, another thread calls `on_news` when there may be."""
        with self._lock:
            if self.stopping or not (self._loaded and self._has_room_for_results()):
                self._on_news = on_news
                return None
            (entry,) = self._form_batch(0.0)
            if self._inbox and 2 * self._loaded_count <= self.ahead:  # not for each, since waking is dear
                self._to_load.notify()
            return entry

    def predicted(self, entries: list[Entry]) -> None:
        now = time.monotonic()
        for entry in entries:
            entry.queued_at = now
        with self._lock:
            self._results.extend(entries)
            # A group is cheaper to save, so with plenty of work in hand results gather, until `wake_savers` at most.
            began = self.predicting_since or entries[0].began or now
            if len(self._results) >= min(_GROUP, self.backlog) or now - began > _DEAR:
                self._wake_a_saver()

    def wake_savers(self) -> None:
        with self._lock:
            self._wake_a_saver()

    def next_to_save(self, most: int) -> list[Entry]:
        """Wait for results. Answer with `saved`."""
        with self._lock:
            self._idle_savers += 1
            while not self._results:
                self._to_save.wait()
            self._idle_savers -= 1
            count = min(most, len(self._results))
            self._saving += count
            entries = [self._results.popleft() for _ in range(count)]
            self._wake_a_saver()
            return entries

    def saved(self, count: int) -> None:
        with self._lock:
            self._saving -= count
            if self.predicting_since is None:
                self._wake_predict()
            if self.stopping:
                self._saved.notify_all()

    def recall(self, keep: int) -> list[Work]:
        """Remove and return what can be given back, so that `keep` remain with those in the current call."""
        with self._lock:
            waiting: list[Work | Entry] = [entry for group in self._loaded.values() for entry in group]
            keep = max(0, keep - self._loading - (self._predicting if self.predicting_since else 0))
            spare = {task for task in (*waiting, *self._inbox)[keep:] if _is_recallable(task)}
            self._inbox = deque(task for task in self._inbox if task not in spare)
            groups = (
                (key, deque(entry for entry in group if entry not in spare)) for key, group in self._loaded.items()
            )
            self._loaded = {key: group for key, group in groups if group}
            self._loaded_count = sum(map(len, self._loaded.values()))
        return sorted(
            (task.work if isinstance(task, Entry) else task for task in spare), key=lambda work: work.ticket.id
        )

    def stop(self) -> None:
        """Let nothing more be loaded or predicted, and wait until what is computed is saved."""
        with self._lock:
            self.stopping = True
            self._to_load.notify_all()
            self._to_predict.notify()
            self._to_save.notify_all()
            while self._results or self._saving:
                self._saved.wait()

    def _wake_predict(self) -> None:
        self._to_predict.notify()
        if self._on_news and self._loaded:
            on_news, self._on_news = self._on_news, None
            on_news()

    def _wake_a_saver(self) -> None:
        """Just one, which wakes the next if it leaves any results: each waking costs as much as saving one does."""
        if self._results:
            self._to_save.notify()

    def _more_is_coming(self) -> bool:
        return bool(self._loading) or self.loaders_are_behind

    def _room(self) -> int:
        """Two batches may wait, beside one item for each loader."""
        if self._light:
            return len(self._inbox)
        if self._loaded_bytes >= _MOST_BYTES:
            return 0
        return max(2 * self._sizes.latest.size, self.ahead) + self.loaders - self._loaded_count - self._loading

    def _has_room_for_results(self) -> bool:
        return len(self._results) < max(2 * self._sizes.latest.size, self.ahead) + MOST_AT_ONCE

    def _form_batch(self, now: float) -> list[Entry]:
        if not self._loaded:
            return []
        pairs = self._loaded.items()
        key, oldest = min(pairs, key=lambda pair: pair[1][0].queued_at) if len(pairs) > 1 else next(iter(pairs))
        size = self._size(oldest[0])
        if len(oldest) < size and self._more_is_coming() and now - oldest[0].queued_at < self._linger:
            full = [key for key, group in self._loaded.items() if len(group) >= self._size(group[0])]
            if not full:
                return []
            key, size = full[0], self._size(self._loaded[full[0]][0])
        group = self._loaded[key]
        batch = [group.popleft()] if size == 1 else [group.popleft() for _ in range(min(len(group), size))]
        if not group:
            del self._loaded[key]
        self._loaded_count -= len(batch)
        if self._loaded_bytes:
            self._loaded_bytes -= sum(entry.nbytes for entry in batch)
        return batch

    def _size(self, entry: Entry) -> int:
        return 1 if entry.unbatched else self._sizes.of(entry.shape, entry.value).size


def _is_recallable(task: Work | Entry) -> bool:
    if isinstance(task, Entry):
        return task.part < 0 and not task.unbatched and task.failed_at is None
    return not (task.has_begun or task.ticket.alone)

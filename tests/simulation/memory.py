"""A shared filesystem in memory, and clients that see it as badly as real ones do."""

import errno
import io
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from shardrun.job.protocol import layout
from shardrun.storage import FOLDER, Info, Listing, RetryingStorage, Storage, join, split
from tests.simulation.stand_ins import start_thread
from tests.simulation.world import Broken

CLOCK = 1e6
"""How far the server's clock is from the world's."""


@dataclass(frozen=True)
class Weather:
    slow: float = 0.0
    """The share of calls that take up to a second, not milliseconds."""
    errors: float = 0.0
    """The share of requests that are lost, and of replies."""
    torn: float = 0.0
    """The share of heartbeat reads that catch a write half done."""
    old_listings: float = 0.0
    """The share of listings that repeat the last one, at once, unless `refresh` came between."""
    remembers_absence: float = 0.0
    """For how many seconds "no such file" is remembered, unless `refresh` comes first."""
    parallel: int = 1


@dataclass(eq=False)
class File:
    data: bytes
    maker: str
    made: float
    inode: int = field(default_factory=itertools.count(1).__next__)
    writes: int = 0
    changed: float = 0.0
    """When it was last written or given a name."""
    renames: int = 0

    @property
    def stamp(self):
        return f"{len(self.data)} {self.writes} {self.inode} {1 + self.writes + self.renames}"


class Server:
    """The truth. Every change goes past the referee."""

    def __init__(self, referee):
        self.referee = referee
        self._folders = defaultdict(dict)

    def get(self, key):
        folder, name = split(key)
        return self._folders[folder].get(name)

    def set(self, key, file):
        folder, name = split(key)
        self.referee.named(key, file, self.get(key))
        self._folders[folder][name] = file

    def remove(self, key, by):
        folder, name = split(key)
        if file := self._folders[folder].pop(name, None):
            self.referee.removed(key, file, by)

    def under(self, key):
        """The files of this name, or in a folder of this name."""
        if file := self.get(key):
            return {key: file}
        inside = [(path, files) for path, files in self._folders.items() if f"{path}/".startswith(f"{key}/")]
        return {join(path, name): file for path, files in inside for name, file in files.items()}

    def list(self, folder):
        inside = [split(path)[1] for path in self._folders if path and split(path)[0] == folder]
        return Listing(list(self._folders[folder]), inside)

    def files(self):
        return {join(folder, name): file for folder, files in self._folders.items() for name, file in files.items()}


class Client(Storage):
    """One machine's mount. Any other task may run, and `on_step` may kill or freeze this one, around every request."""

    location = "memory"

    def __init__(self, world, server, name, weather, chance, on_step):
        self.parallel = weather.parallel
        self.cut_off = False
        self._world, self._server, self._name = world, server, name
        self._weather, self._chance, self._on_step = weather, chance, on_step
        self._listings = {}
        self._absent_until = defaultdict(dict)

    def _travel(self):
        self._on_step()
        luck = self._chance.random
        self._world.sleep(luck() * (1.0 if luck() < self._weather.slow else 0.02))
        if self.cut_off or luck() < self._weather.errors:
            raise OSError(errno.EIO, "lost")

    def _request(self, call, *arguments):
        self._travel()
        try:
            reply = call(*arguments)
        except Broken as error:
            self._world.abort(error)  # a claimer that has been stopped swallows errors
        self._travel()
        return reply

    def _look_up(self, key):
        folder, name = split(key)
        if self._absent_until[folder].get(name, 0.0) > self._world.now:
            return None
        if (file := self._server.get(key)) is None:
            self._absent_until[folder][name] = self._world.now + self._weather.remembers_absence
        return file

    def _give_name(self, key, file, replace=False):
        folder, name = split(key)
        self._absent_until[folder].pop(name, None)
        if self._server.get(key) and not replace:
            return None
        file.changed, file.renames = self._world.now, file.renames + 1
        self._server.set(key, file)
        return file

    def _write(self, file, data):
        file.data, file.changed, file.writes = data, self._world.now, file.writes + 1

    def _new(self, key, data=b"", replace=False):
        return self._give_name(key, File(data, self._name, self._world.now), replace)

    def _list(self, folder):
        self._listings[folder] = listing = self._server.list(folder)
        for name in listing.files:
            self._absent_until[folder].pop(name, None)
        return listing

    def list(self, folder):
        if (listing := self._listings.get(folder)) and self._chance.random() < self._weather.old_listings:
            self._world.sleep(0.0001)
        else:
            listing = self._request(self._list, folder)
        return Listing(self._chance.sample(listing.files, len(listing.files)), list(listing.folders))

    def refresh(self, folder):
        """As nfs(5) has it, a client that sees the folder's time move also drops its lookups there."""
        self._listings.pop(folder, None)
        self._absent_until.pop(folder, None)

    def info(self, key):
        file = self._request(self._look_up, key)
        return file and Info(len(file.data), CLOCK + file.made, changed=CLOCK + max(file.made, file.changed))

    def stamps(self, folder, names):
        def stamp(key):
            return file.stamp if (file := self._look_up(key)) else FOLDER if self._server.under(key) else ""

        try:
            return self._request(lambda: [stamp(join(folder, name)) for name in names])
        except OSError:
            return [""] * len(names)

    def open(self, key):
        if (data := self.read(key)) is None:
            raise FileNotFoundError(errno.ENOENT, "no such file")
        return io.BytesIO(data)

    def read(self, key):
        data = self._request(lambda: (file := self._look_up(key)) and file.data)
        if data and key.startswith(layout.RUNNERS) and self._chance.random() < self._weather.torn:
            return data.replace(b'"beat": ', b'"beat":9')
        return data

    def create(self, key, data):
        if file := self._request(self._new, key):
            try:
                self._request(self._write, file, data)
            except OSError:
                self.remove(key)
                raise
        return file is not None

    def overwrite(self, key, data):
        try:
            self._request(self._new, key, data, True)
        except OSError:
            self._server.referee.stalled(self._name)  # only heartbeats are overwritten
            raise

    def remove(self, key):
        self._request(self._server.remove, key, self._name)

    remove_tree = remove

    def move(self, key, to):
        def rename():
            if not self._server.under(to):
                for name, file in self._server.under(key).items():
                    self._give_name(to + name.removeprefix(key), file)
                    self._server.remove(name, self._name)
            return bool(self._server.under(to))

        return self._request(rename)

    def write_draft(self, draft, data):
        file = self._request(self._new, draft, data[: len(data) // 2], True)
        self._request(self._write, file, data)

    def discard_draft(self, draft):
        for key in [join(draft, name) for name in self._server.list(draft).files]:
            self.remove(key)

    def publish(self, draft, key, replace=False):
        def link():
            if file := self._server.get(draft):
                return self._give_name(key, file, replace) is not None
            if self._server.get(key):
                return False
            raise FileNotFoundError(errno.ENOENT, "no such draft")

        first = self._request(link)
        self.remove(draft)
        return first

    def _local_only(self, *_):
        raise NotImplementedError("only handlers need local files")

    local = draft_path = flush_draft = _local_only


class Patient(RetryingStorage):
    """The real thing, with tasks in place of its threads."""

    def __init__(self, raw, world):
        super().__init__(raw, world.sleep)
        self._world = world

    def map(self, call, values):
        values = list(values)
        if self.raw.parallel == 1 or len(values) < 2:
            return [call(value) for value in values]
        results, errors = {}, []

        def one(at):
            try:
                results[at] = call(values[at])
            except Exception as error:
                errors.append(error)

        for thread in [start_thread(self._world, "storage", partial(one, at)) for at in range(len(values))]:
            thread.join()
        if errors:
            raise errors[0]
        return [results[at] for at in range(len(values))]

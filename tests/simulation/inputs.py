"""IN in memory, and the ways in which people change it."""

from pathlib import Path

from shardrun.storage import Info, join, split
from tests.simulation.memory import CLOCK, Client, File, Server, Weather

TABLE = "t.csv"


class Inputs(Server):
    """It has no referee, since a run has only a `Mount`, which cannot write."""

    def __init__(self, world, chance):
        super().__init__(None)
        self._world, self._chance = world, chance
        self._undo, self._fresh = [], 0
        self._folder_times = {}
        self.readers = set()
        """The work that is under way."""

    def contents(self):
        return {key: file.data.decode() for key, file in self.files().items()}

    def folder_info(self, folder):
        if times := self._folder_times.get(folder):
            return Info(0, CLOCK + times[0], is_folder=True, changed=CLOCK + times[1])
        return None

    def new_text(self):
        """Most have one size, so that sizes tell little."""
        self._fresh += 1
        return f"v{self._fresh:02}" + "+" * (self._chance.random() < 0.2)

    def write(self, key, text):
        """In place, if the file is there."""
        if file := self.get(key):
            file.data, file.made, file.writes = text.encode(), self._world.now, file.writes + 1
        else:
            self.set(key, File(text.encode(), "user", self._world.now))

    def set(self, key, file):
        """As `mv` does, it leaves the time of the last write."""
        folder, name = split(key)
        self._folders[folder].pop(name, None)
        if file:
            file.changed, file.renames = self._world.now, file.renames + 1
            self._folders[folder][name] = file
        self._folder_times[folder] = (self._world.now, self._world.now)

    def change(self, how):
        before = self.contents()
        getattr(self, how)()
        if how != "undo":
            self._undo.append(before)

    def undo(self):
        before, now = self._undo.pop() if self._undo else self.contents(), self.contents()
        for key in sorted(before | now):
            if key not in before:
                self.set(key, None)
            elif before[key] != now.get(key):
                self.write(key, before[key])

    def _replace(self, key, text):
        """With a file from the same archive, which has the same time."""
        self.set(key, File(text.encode(), "user", self.get(key).made))

    def copy(self):
        """As `cp -r` does, it gives every file a new inode and new times."""
        for key, file in self.files().items():
            self.set(key, File(file.data, "user", self._world.now))


class Files(Inputs):
    changes = ("edit", "edit", "replace", "swap", "rename", "undo", "undo", "copy", "switch_folder")

    def __init__(self, world, chance):
        super().__init__(world, chance)
        self._readers_at_switch = set()
        for folder in chance.choice(([""], ["", "sub"])):
            for at in range(chance.randint(1, 3)):
                self.write(join(folder, f"{at}.in"), self.new_text())
        self._other_folder = {name: File(self.new_text().encode(), "user", 0.0) for name in self.list("sub").files}

    def _any(self):
        return self._chance.choice(sorted(self.files()))

    def edit(self):
        self.write(self._any(), self.new_text())

    def replace(self):
        self._replace(self._any(), self.new_text())

    def swap(self):
        for key, file in zip(keys := (self._any(), self._any()), [self.get(key) for key in keys[::-1]], strict=True):
            self.set(key, file)

    def rename(self):
        file = self.get(key := self._any())
        self.set(key, None)
        self.set(join(split(key)[0], f"{self._chance.randrange(5)}.in"), file)

    def switch_folder(self):
        """Two folders trade names, which moves no file's stamp. Nothing shows that if it is undone during one read."""
        if self._other_folder and self.readers.isdisjoint(self._readers_at_switch):
            self._folders["sub"], self._other_folder = self._other_folder, self._folders["sub"]
            self._folder_times |= {"": (self._world.now, self._world.now), "sub": (0.0, self._world.now)}
            self._readers_at_switch = set(self.readers)


class Table(Inputs):
    changes = ("edit", "edit", "replace", "shuffle", "shorten", "append", "undo", "undo", "copy")

    def __init__(self, world, chance):
        super().__init__(world, chance)
        self._save([self.new_text() for _ in range(chance.randint(2, 6))])

    @property
    def _rows(self):
        return self.contents()[TABLE].split()[1:]

    def _save(self, rows):
        self.write(TABLE, "\n".join(["text", *rows, ""]))

    def edit(self):
        rows = self._rows
        rows[self._chance.randrange(len(rows))] = self.new_text()
        self._save(rows)

    def replace(self):
        self._replace(TABLE, self.contents()[TABLE].replace(self._chance.choice(self._rows), self.new_text()))

    def shuffle(self):
        self._save(self._chance.sample(self._rows, len(self._rows)))

    def shorten(self):
        self._save(self._rows[self._chance.randrange(len(self._rows)) :])

    def append(self):
        self._save([*self._rows, self.new_text()])


class Mount(Client):
    """One machine's view of IN, which is slow but never wrong."""

    location = "/in"

    def __init__(self, world, inputs, weather, chance, on_step):
        super().__init__(world, inputs, "", Weather(slow=weather.slow), chance, on_step)

    def info(self, key):
        return self._server.folder_info(key) or super().info(key)

    def local(self, key, spare):
        return Path(self.location, key)

    def _give_name(self, *_):
        raise AssertionError("a run wrote to IN")

    remove = _give_name

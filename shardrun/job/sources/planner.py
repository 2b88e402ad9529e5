"""Turn a run's inputs into pieces by the job's plans, and add a plan for inputs that are new or have changed."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from shardrun.cutters.registry import Cutters
from shardrun.errors import UsageError
from shardrun.inputs.content import LARGEST_HASHED, ContentHash, stamps
from shardrun.inputs.scan import Group
from shardrun.job.content.checks import FEW_FILES, Checks
from shardrun.job.content.key_files import KeyFiles
from shardrun.job.content.piece_check import PieceCheck
from shardrun.job.content.seeding import Seeding
from shardrun.job.protocol import layout
from shardrun.job.protocol.completion import mark_incomplete
from shardrun.job.protocol.outputs import Survey
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sources.input_changes import InputChanges, Likeness, reading
from shardrun.job.sources.piece import Piece
from shardrun.job.sources.plans import Planned, Plans, new_plan_id
from shardrun.job.sources.sample import RandomSample
from shardrun.job.sources.source import Planner, RunContext, say_set_aside
from shardrun.storage import join, split


@dataclass
class _Coverage:
    entries: list[Planned]
    """Those that hold the run's inputs."""
    new: list[str]
    changed: dict[str, Likeness]
    """By the entry's place."""


class PiecePlanner(Planner):
    def __init__(self, run: RunContext, cutters: Cutters, piece_size: int, file_types: list[str]) -> None:
        """`file_types` are those that the model or its cutters take."""
        super().__init__()
        self._run = run
        self._session = session = run.session
        self._cutters = cutters
        self._piece_size = piece_size
        self._file_types = file_types
        self._plans = Plans(session.storage, session.id)
        self._outputs = PieceOutputs(session.storage, session.id)
        self._checks = Checks(session, run.stopped)
        self._changes = InputChanges(session.storage, run.root.storage, session.id)
        self._selected: list[str] = []
        self._entries: list[Planned] = []
        self._by_item: dict[str, Planned] = {}
        self._plans_read = self._hashed_bytes = 0
        self._was_done = False

    def items(self, found: Iterable[Group]) -> Iterator[Group]:
        names = [join(group.folder, name) for group in found for name in group.names]
        with self._run.planning:
            self._plans.read_new(fresh=self._session.has_heartbeat)
            self._selected = self._select(names)
            entries, left = self._check(is_last=False)
            entries, self._was_done, self._plans_read = self._ready(entries), left == 0, self._plans.count
        self._entries, by_folder = entries, dict[str, list[str]]()
        for entry in entries:
            by_folder.setdefault(entry.folder, []).extend(split(piece)[1] for piece in entry.pieces)
            self._by_item |= dict.fromkeys(entry.pieces, entry)
        self.sizes = {piece: size for entry in entries for piece, size in entry.sizes(self._cutters).items()}
        return (Group(folder, names) for folder, names in by_folder.items())

    def population(self) -> tuple[int, str] | None:
        counts = [entry.count for entry in self._entries]
        unit = "row" if self._run.settings.has_rows else self._cutters.unit if self._cutters.split_files else "file"
        return None if None in counts else (sum(filter(None, counts)), unit or "part")

    def sample(self, size: int) -> RandomSample:
        entries = self._entries
        population = (len(entries), "file") if self._cutters.split_files else self.population() or (0, "")
        sample = RandomSample.draw(size, (each for entry in entries for each in entry.candidates()), *population)
        looks = list(self._outputs.look_at([item for item, numbers in sample.items.items() if numbers], fresh=False))
        are_saved = self._session.storage.map(lambda look: self._has_saved(sample.items[look[0]], *look), looks)
        for item, _, _ in itertools.compress(looks, are_saved):
            del sample.items[item]
        return sample

    def _has_saved(self, numbers: frozenset[int] | None, item: str, name: str, survey: Survey) -> bool:
        """Whether a piece's part of the sample is known to be done, without loading a model."""
        if self._cutters.splitting or not (numbers and (listed := survey.checkpoints.get(name))):
            return False
        saved = self._outputs.checkpoints.read(item, self._by_item[item].id, max(listed))
        is_whole = len(saved.lines) == self.sizes[item]  # then it is only left to publish
        return not is_whole and all(number in saved.lines and number not in saved.versions for number in numbers)

    def is_current(self) -> bool:
        if self._was_done:
            return True
        entries, left = self._check(is_last=True)
        ours = {piece: entry.id for piece, entry in self._by_item.items()}
        return not left and ours == {piece: entry.id for entry in entries for piece in entry.pieces}

    def piece_of(self, item: str) -> Piece:
        return self._piece(self._by_item[item], item)._replace(plans_read=self._plans_read)

    def _piece(self, entry: Planned, output: str) -> Piece:
        now, stamp = self._changes.versions.get(entry.name), self._changes.stamps.get(entry.name, "")
        piece = entry.piece(output, self._cutters, self._run.settings.keep, now, stamp if now else "")
        return piece._replace(model=self._run.model_id)

    def _select(self, names: list[str]) -> list[str]:
        """Return those of the files that are inputs. The plans so far have been read."""
        return names

    @abstractmethod
    def _new_entries(self, names: list[str]) -> list[Planned]: ...

    @abstractmethod
    def _entry_anew(self, entry: Planned) -> Planned:
        """Plan an input again, with a new id."""

    def _carry_over(self, entry: Planned) -> Planned | None:
        """Return an entry with the same pieces and any more, if there is one. The input begins as it did."""
        return entry

    def _likeness(self, entry: Planned) -> Likeness:
        return self._changes.compare(entry)

    def _may_gain(self, entry: Planned) -> bool:
        """Whether a new entry is worth reading for results that the job has in its other pieces."""
        return True

    def _ready(self, entries: list[Planned]) -> list[Planned]:
        """Check the run's entries before any piece is claimed, and complete them."""
        return entries

    def _fingerprinted(self, entry: Planned) -> Planned:
        """Give a hash to an entry whose input was not read whole. Others wait for it, so a run hashes only so much."""
        assert entry.version
        self._hashed_bytes += entry.version.size
        if self._hashed_bytes > LARGEST_HASHED:
            return replace(entry, ends=self._changes.ends(entry.name, entry.version))
        with reading(entry.name), self._run.root.storage.open(entry.name) as file:
            return replace(entry, sha256=ContentHash(file).of_first(entry.version.size))

    def _check(self, is_last: bool) -> tuple[list[Planned], int | None]:
        """Return the run's entries once they are all current, and how many pieces are open if all was looked at."""
        left: int | None = None
        while True:
            found = self._coverage(is_last)
            if not (found.new or found.changed or self._of_other_epochs()):
                if left is not None:
                    return found.entries, left
                check = self._look(found.entries)
                if not self._needs_mending(found.entries, check):
                    if not self._reads_files(found.entries):
                        return found.entries, len(check.found.open)
                    if len(check.found.published) * self._piece_size <= FEW_FILES:
                        if check.check_files(mends=False):
                            return found.entries, len(check.found.open)
                    elif not is_last and self._checks.others_are_at_work():
                        return found.entries, None
            about = [layout.digest("\0".join(self._selected)), is_last, *self._run.topic]
            left = self._checks.share(about, lambda: self._mend(is_last))

    def _coverage(self, is_last: bool) -> _Coverage:
        self._run.read_manifest()
        self._plans.read_new(fresh=self._session.has_heartbeat)
        new = dict.fromkeys(self._selected)
        entries = [one for one in self._plans.entries.values() if [new.pop(n) for n in one.inputs if n in new]]
        # Rows that were appended during a run are left for the next, or a table that keeps growing would never end it.
        fine = (Likeness.SAME, Likeness.GROWN) if is_last else (Likeness.SAME,)
        likeness = {entry.place: self._likeness(entry) for entry in entries if entry.version}
        return _Coverage(entries, list(new), {place: each for place, each in likeness.items() if each not in fine})

    def _of_other_epochs(self) -> list[Planned]:
        return [entry for entry in self._plans.entries.values() if entry.epoch < self._run.manifest.epoch]

    def _look(self, entries: list[Planned]) -> PieceCheck:
        check = PieceCheck(self._run, self._cutters, self._outputs, self._checks)
        check.look(entries, self._plans.entries.values())
        return check

    def _needs_mending(self, entries: list[Planned], check: PieceCheck) -> bool:
        found, is_open = check.found, set(check.found.open).intersection
        is_wrong = bool(found.stale or found.unkeyed or found.surplus)
        return is_wrong or any(self._unseen(one, check.key_files, is_open) for one in entries)

    def _reads_files(self, entries: list[Planned]) -> bool:
        return any(entry.version is None or (self._cutters.file_column and not entry.holds_urls) for entry in entries)

    def _unseen(self, entry: Planned, key_files: KeyFiles, is_open: Callable[[list[str]], object]) -> set[str]:
        """Return a digest for each stock of earlier results that the entry's pieces have not been offered."""
        pieces = entry.pieces if key_files.aside or self._other_jobs else []
        aside = [each.tag for piece in pieces for each in key_files.aside.get(layout.digest(piece), ())]
        stocks = {*([layout.digest("".join(aside))] if aside else []), *(self._other_jobs if is_open(pieces) else [])}
        return stocks.difference(entry.seeded)

    @cached_property
    def _other_jobs(self) -> list[str]:
        """A digest of what each job of --reuse holds. A run that only added checkpoints has left its heartbeat."""
        folders = layout.KEYS, layout.RUNNERS
        listings = ([name for at in folders for name in job.list(at, fresh=True).files] for job, _ in self._run.reuse)
        return [layout.digest("".join(sorted(names))) for names in listings]

    def _mend(self, is_last: bool) -> int:
        """Plan, set aside and reuse. The plan comes last, so a successor starts again from the one before."""
        coverage = self._coverage(is_last)
        revised, anew = self._revise(coverage)
        known = self._plans.entries | revised
        kept = [known[entry.place] for entry in coverage.entries if entry.place not in anew]
        check = self._look(kept)
        found = check.found
        by_piece = {piece: entry for entry in kept for piece in entry.pieces}
        check.adopt([self._piece(by_piece[piece], piece) for piece in found.unkeyed])
        if self._reads_files(kept):
            check.check_files(mends=True)
        given_up = [known[entry.place] for entry in self._of_other_epochs() if entry.place not in anew]
        anew |= {entry.place: self._for_new_model(entry) for entry in given_up}
        added = self._new_entries(coverage.new)
        self._checks.require_turn()
        self._set_aside(found.stale, [*anew.values(), *added], [known[place] for place in anew])
        changed = [known[place].name for place in anew if place in coverage.changed]
        say_set_aside([*changed, *found.changed_files], sum(len(entry.pieces) for entry in given_up))
        selected = [anew.get(entry.place) or known[entry.place] for entry in coverage.entries] + added
        seeded = self._seed(selected, {entry.place for entry in added if self._may_gain(entry)}, found.gone_sizes)
        if changes := revised | anew | {entry.place: entry for entry in added} | seeded:
            self._checks.require_turn()
            self._plans.add([replace(entry, epoch=self._run.manifest.epoch) for entry in changes.values()])
        found = self._look(selected).found
        for some in self._checks.steps(found.surplus):
            self._outputs.files.set_aside_paths(some)
        return len(found.open) + len(found.stale)  # a worker may have published by the old plan meanwhile

    def _for_new_model(self, entry: Planned) -> Planned:
        """A pack loses its files that are gone, which could only fail."""
        left = itertools.compress(entry.inputs, stamps(self._run.root.storage, entry.inputs))
        return replace(entry, id=new_plan_id(), seeded=(), names="\0".join(left) or entry.names)

    def _revise(self, coverage: _Coverage) -> tuple[dict[str, Planned], dict[str, Planned]]:
        """Return the entries of changed inputs that keep their pieces, and those that do not, each by its place."""
        revised, anew, settings = dict[str, Planned](), dict[str, Planned](), self._run.settings
        for place, likeness in coverage.changed.items():
            entry = self._plans.entries[place]
            stamp, now = self._changes.stamps[entry.name], self._changes.versions[entry.name]
            begins_alike = likeness is Likeness.GROWN or (likeness is Likeness.UNKNOWN and settings.accept_change)
            if begins_alike and (carried := self._carry_over(replace(entry, version=now, stamp=stamp))):
                self._changes.require_unmoved(entry.name, now, stamp)
                revised[place] = carried
                continue
            if not settings.recompute and self._look([entry]).found.unkeyed:
                self._checks.require_turn()  # a piece that a successor has just moved seems to have no keys
                vouch = ", or --accept-change if what it held then is unchanged" * (likeness is Likeness.UNKNOWN)
                raise UsageError(
                    f"{entry.name} has {'been touched' if vouch else 'changed'} since an earlier shardrun made its "
                    "results, and they have no keys to tell which still hold.\n"
                    f"Add --recompute to make them all again{vouch}. Or put it back as it was, and run once."
                )
            anew[place] = self._entry_anew(entry)
            self._changes.versions.pop(entry.name)
        return revised, anew

    def _set_aside(self, stale: list[str], fresh: list[Planned], replaced: list[Planned]) -> None:
        """Set aside the stale pieces, those of replaced entries, and any that a planner made before it died."""
        planned = {piece for entry in self._plans.entries.values() for piece in entry.pieces}
        pieces = dict.fromkeys([*stale, *(piece for entry in replaced for piece in entry.pieces)])
        storage, key_files = self._session.storage, KeyFiles(self._session.storage)
        for folder, survey in self._outputs.survey_each(sorted({entry.folder for entry in fresh}), fresh=True):
            for stray in sorted({join(folder, name) for name in survey.names} - planned):
                if not key_files.of(stray):  # it would count as done, whatever is in it
                    raise UsageError(
                        f"{storage.location} holds {self._outputs.file_of(stray) or stray}, but not the plan that says "
                        f"what is in it.\nIf it was copied, copy the hidden folder {layout.HOME} too, in place of this "
                        "one. Or use another output folder."
                    )
                pieces[stray] = None
            pieces |= dict.fromkeys({join(folder, name) for name in survey.checkpoints} - planned)
        if pieces:
            mark_incomplete(storage)
        for some in self._checks.steps(list(pieces)):
            self._outputs.set_aside(some)

    def _seed(self, entries: list[Planned], new: set[str], gone_sizes: set[int]) -> dict[str, Planned]:
        """Offer earlier results to the open pieces that may gain. Return the entries that now say so."""
        check, pieces, seeded = self._look(entries), list[Piece](), dict[str, Planned]()
        is_open, aside = set(check.found.open), check.key_files.aside
        for entry in entries:
            if unseen := self._unseen(entry, check.key_files, is_open.intersection):
                seeded[entry.place] = replace(entry, seeded=(*entry.seeded[-8:], *sorted(unseen)))
            earlier = self._plans.entries.get(entry.place)
            known = set(earlier.pieces if earlier and earlier.id == entry.id else () if earlier else entry.pieces)
            takes_all = entry.place in new or not unseen.isdisjoint(self._other_jobs)
            for piece in filter(is_open.__contains__, entry.pieces):
                is_likely = takes_all or piece not in known or (unseen and layout.digest(piece) in aside)
                if is_likely and piece != entry.join:
                    pieces.append(self._piece(entry, piece))
        if pieces:
            self._run.reused += Seeding(self._run, self._cutters, self._outputs, self._checks).seed(pieces, gone_sizes)
        return seeded

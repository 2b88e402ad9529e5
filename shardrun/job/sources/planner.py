"""Turn a run's inputs into pieces by the job's plans, and add a plan for inputs that are new or have changed."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial

from shardrun.cutters.registry import Cutters
from shardrun.errors import UsageError
from shardrun.inputs.scan import Group
from shardrun.job.protocol import layout
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sources.input_changes import InputChanges
from shardrun.job.sources.piece import Piece
from shardrun.job.sources.plans import Planned, Plans
from shardrun.job.sources.source import Planner, RunContext
from shardrun.storage import join, split
from shardrun.util.logs import log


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
        self._claims = session.claims_on(self._plans.outputs)
        self._changes = InputChanges(run.root.storage, session, run.settings.accept_change)
        self._by_item: dict[str, Planned] = {}

    def items(self, found: Iterable[Group]) -> Iterator[Group]:
        names = [join(group.folder, name) for group in found for name in group.names]
        with self._run.planning:
            self._plans.read_new(fresh=self._session.has_heartbeat)
            entries = self._ready(self._cover(self._select(names)))
        by_folder: dict[str, list[str]] = {}
        for entry in entries:
            by_folder.setdefault(entry.folder, []).extend(split(piece)[1] for piece in entry.pieces)
            self._by_item |= dict.fromkeys(entry.pieces, entry)
        self.sizes = {piece: size for entry in entries for piece, size in entry.sizes(self._cutters).items()}
        return (Group(folder, names) for folder, names in by_folder.items())

    def piece_of(self, item: str) -> Piece:
        entry = self._by_item[item]
        piece = entry.piece(item, self._cutters, self._run.settings.keep, self._changes.versions.get(entry.name))
        return piece._replace(plans_read=self._plans.count)

    @abstractmethod
    def _select(self, names: list[str]) -> list[str]:
        """Return those of the files that are inputs. The plans so far have been read."""

    @abstractmethod
    def _new_entries(self, names: list[str]) -> list[Planned]: ...

    @abstractmethod
    def _entry_anew(self, entry: Planned) -> Planned:
        """Plan an input again, from which nothing has been made."""

    @abstractmethod
    def _carry_over(self, entry: Planned, is_begun: bool) -> Planned:
        """Return an entry with the same pieces, and any more. The input still has its planned content."""

    def _outdated(self, entries: list[Planned]) -> list[Planned]:
        """Return the entries of tables and archives that cannot be used as they are."""
        return [entry for entry in entries if not self._changes.is_unchanged(entry)]

    def _ready(self, entries: list[Planned]) -> list[Planned]:
        """Check the run's entries before any piece is claimed, and complete them."""
        return entries

    def _cover(self, selected: list[str]) -> list[Planned]:
        """Return the entries that hold these inputs, once every one of them is in some plan."""
        while True:
            new = dict.fromkeys(selected)
            entries = [one for one in self._plans.entries.values() if [new.pop(n) for n in one.inputs if n in new]]
            outdated = self._outdated([one for one in entries if one.version])
            if not (new or outdated):
                return entries
            self._session.register()
            while not self._plans.read_new(fresh=self._session.has_heartbeat):
                try:
                    if self._plans.try_to_add(self._claims, partial(self._plan, list(new), outdated)):
                        continue
                except UsageError:
                    if self._plans.has_new():  # we were taken for dead, and have seen the work of our successor
                        continue
                    raise
                log.info("Another runner is planning the pieces. Waiting for it.", extra={"once": True})
                if self._run.stopped.wait(0.3):
                    return []

    def _plan(self, names: list[str], outdated: list[Planned]) -> list[Planned]:
        revised = self._changes.revise(outdated, self._carry_over)
        anew = [self._entry_anew(entry) for entry, kept in zip(outdated, revised, strict=True) if kept is None]
        entries = [*filter(None, revised), *anew, *self._new_entries(names)]
        self._refuse_pieces_without_a_plan(entries)
        return entries

    def _refuse_pieces_without_a_plan(self, entries: list[Planned]) -> None:
        """Raise if OUT holds a piece that no plan has. It would count as done, whatever is in it."""
        storage = self._session.storage
        planned = {piece for entry in self._plans.entries.values() for piece in entry.pieces}
        outputs, folders = PieceOutputs(storage, self._session.id), sorted({entry.folder for entry in entries})
        for folder, survey in outputs.survey_each(folders, fresh=True):
            if stray := min({join(folder, name) for name in survey.names} - planned, default=None):
                raise UsageError(
                    f"{storage.location} holds {outputs.file_of(stray) or stray}, but not the plan that says what is "
                    f"in it.\nIf it was copied, copy the hidden folder {layout.HOME} too, in place of this one. "
                    "Or use another output folder."
                )

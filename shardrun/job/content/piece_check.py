"""The check of published pieces: each must be of its entry's latest plan, and its files must be as they were."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from shardrun.cutters.registry import Cutters
from shardrun.errors import ItemError
from shardrun.inputs.content import Content, is_same, size_of, stamps
from shardrun.job.content.adoption import Adoption, Age, refuse_older
from shardrun.job.content.aside import Shelved, stored_digest
from shardrun.job.content.checks import Checks, read_each
from shardrun.job.content.key_files import KeyFiles
from shardrun.job.content.keys import Basis, Given
from shardrun.job.content.wholes import read_files, whole_of, wholes_of
from shardrun.job.protocol import layout
from shardrun.job.sinks.notes import FORMATS
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sources.piece import Piece
from shardrun.job.sources.plans import Planned
from shardrun.job.sources.source import RunContext
from shardrun.storage import join, split


@dataclass
class Findings:
    published: dict[str, Shelved] = field(default_factory=dict)
    """The pieces of the latest plans, each with its keys."""
    unkeyed: list[str] = field(default_factory=list)
    """Those of an earlier format."""
    stale: list[str] = field(default_factory=list)
    surplus: list[str] = field(default_factory=list)
    """The results of rows or parts past the end of an input, which a runner made while that was longer."""
    open: list[str] = field(default_factory=list)
    changed_files: list[str] = field(default_factory=list)
    gone_sizes: set[int] = field(default_factory=set)


class PieceCheck:
    """It is for one look at OUT."""

    def __init__(self, run: RunContext, cutters: Cutters, outputs: PieceOutputs, checks: Checks) -> None:
        self._run, self._cutters, self._outputs, self._checks = run, cutters, outputs, checks
        self._storage, self._root = run.session.storage, run.root.storage
        self.key_files = KeyFiles(self._storage, run.session.id)
        self.found = Findings()

    def look(self, entries: Sequence[Planned], others: Iterable[Planned]) -> Findings:
        """Sort the pieces of these entries by listings alone, unless a piece may be one of several."""
        found, plans = self.found, {piece: entry.id for entry in entries for piece in entry.pieces}
        spared = {piece for entry in others for piece in entry.pieces}.difference(plans)
        surveys = dict(self._outputs.survey_each(sorted({entry.folder for entry in entries}), fresh=True))
        made = [join(folder, name) for folder, survey in surveys.items() for name in sorted(survey.names)]
        for output in made:  # the keys are listed after the pieces, since they are written before them
            if output not in spared:
                names = self._keys_of(output, plans.get(output))
                if own := [name for name in names if name.plan == plans.get(output)]:
                    found.published[output] = own[-1]
                elif names:
                    found.stale.append(output)
                elif output in plans:
                    found.unkeyed.append(output)
        for output in plans:
            folder, name = split(output)
            if name not in surveys[folder].names and name not in surveys[folder].failures:
                found.open.append(output)
        for entry in entries:
            found.surplus += self._surplus(entry, surveys[entry.folder].numbered)
            if entry.stretches and entry.join in found.published:
                has_all = all(map(found.published.__contains__, entry.pieces))
                if not (has_all and self._storage.info(entry.stretches.joined)):
                    found.stale.append(entry.join)
        return found

    def _surplus(self, entry: Planned, names: list[str]) -> list[str]:
        if not (names and entry.folder and entry.count is not None and self._outputs.files.are_used):
            return []
        are_folders = len(self._cutters.splitting) + bool(entry.table) > 1
        suffix = "" if are_folders else self._run.manifest.shape["suffix"]
        is_result = re.compile("([0-9]+)" + (".*" if suffix in FORMATS else re.escape(suffix))).fullmatch
        return [join(entry.folder, each[0]) for each in map(is_result, names) if each and int(each[1]) >= entry.count]

    def _keys_of(self, output: str, plan: str | None) -> list[Shelved]:
        names = self.key_files.in_place(layout.digest(output))
        if len({name.result for name in names}) == 1 and any(name.plan == plan for name in names):
            return names
        if not (names := self.key_files.of(output)):
            return []
        file = self._outputs.file_of(output)
        if not (result := file and stored_digest(self._storage, file)):
            return [name._replace(plan="") for name in names]  # another runner has just set it aside, as stale
        if all(name.result != result for name in names):  # it may have been published since the keys were listed
            names = KeyFiles(self._storage).of(output)
        return [name for name in names if name.result == result]

    def check_files(self, mends: bool) -> bool:
        """Return whether every file has its recorded stamp. If it `mends`, those that do not are read."""
        found, is_untouched = self.found, True
        for some in self._checks.steps(list(found.published)):
            names = [found.published[output] for output in some]
            for output, name, header in zip(some, names, self._storage.map(self.key_files.header, names), strict=True):
                now = stamps(self._root, [path for path, *_ in header["files"]])
                pairs = list(zip(header["files"], now, strict=True))
                found.gone_sizes.update(size_of(file[1]) for file, stamp in pairs if not stamp)
                touched = [file for file, stamp in pairs if stamp and stamp != file[1]]
                is_untouched &= not touched
                if touched and mends:
                    self._compare(output, name, header, touched)
        return is_untouched

    def _compare(
        self, output: str, name: Shelved, header: dict[str, list[list[str]]], touched: list[list[str]]
    ) -> None:
        same = read_each(self._storage, lambda file: is_same(Content(*file[1:]), self._root, file[0]), touched)
        if changed := [file[0] for file, now in zip(touched, same, strict=True) if now is None]:
            self.found.changed_files += changed
            self.found.stale.append(output)
        elif self._run.session.has_heartbeat:
            for file, now in zip(touched, filter(None, same), strict=True):
                file[1] = now.stamp
            self.key_files.put(name, header, self.key_files.keys(name))

    def adopt(self, pieces: Sequence[Piece]) -> None:
        """Give keys to pieces that have none. Their tables or archives are unchanged."""
        adoption = Adoption(self._run)
        older = list[str]()
        for some in self._checks.steps(pieces):
            for piece in some:
                with contextlib.suppress(ItemError):  # `collect` says that it is damaged
                    older += self._adopt(piece, adoption)
        refuse_older(older)

    def _adopt(self, piece: Piece, adoption: Adoption) -> list[str]:
        run, file = self._run, self._outputs.file_of(piece.output)
        if not (file and (written := self._storage.info(file))):
            return []
        given = Given(run.model, self._cutters, self._root)
        wholes = read_files(run, wholes_of(run, given, piece, self._cutters), lambda paths: [None] * len(paths))
        ages = {each[0]: adoption.age(each[0], written) for *_, each in wholes if each and each[1]}
        if older := [path for path, age in ages.items() if age is Age.OLDER]:
            return older
        # A later model may have finished the piece from the checkpoints of an earlier format, which name no model.
        job = run.manifest
        may_be_mixed = job.first_format < 3 and (not job.epoch or written.modified <= job.recomputed_at)
        model, bases = job.model_at(0.0 if may_be_mixed else written.modified), list[Basis]()
        by_whole = {whole_of(whole[0]): whole for whole in wholes}
        for at, line in enumerate(self._outputs.lines(file)):
            is_alone = not self._cutters.splitting and at < len(wholes)
            _, digest, read = wholes[at] if is_alone else by_whole.get(whole_of(line), ({}, "", None))
            is_good = digest and "error" not in line and (not read or ages.get(read[0]) is Age.CURRENT)
            bases.append(Basis(digest + model + os.urandom(4).hex() if is_good else "", read))
        partless = sorted({file for *_, file in wholes if file} - {basis.file for basis in bases})
        if changed := [path for path, age in ages.items() if age is Age.DOUBTFUL]:
            self.found.changed_files += changed
            self.found.stale.append(piece.output)
            bases = [Basis(key, (read[0], "0 changed", "") if read and not key else read) for key, read in bases]
        if run.session.has_heartbeat:
            result = stored_digest(self._storage, file)
            self.key_files.write(piece.output, result, piece.plan, bases, partless)
        self.found.unkeyed.remove(piece.output)
        return []

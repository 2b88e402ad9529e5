"""The check of outputs that have one input each: set aside what is out of date, and bring back what is known."""

import time
from dataclasses import dataclass, field
from itertools import chain, compress, repeat

from shardrun.inputs.content import Content, content_of, is_same, size_of, stamps
from shardrun.job.content import records
from shardrun.job.content.adoption import Adoption, Age, refuse_older
from shardrun.job.content.aside import stored_digest
from shardrun.job.content.checks import FEW_FILES, Checks, read_each
from shardrun.job.content.file_reuse import FileReuse
from shardrun.job.content.records import Record, Records, Usable, last_word
from shardrun.job.content.vouching import Standing, Vouching
from shardrun.job.protocol import layout
from shardrun.job.protocol.completion import await_outputs
from shardrun.job.protocol.failures import Failure
from shardrun.job.protocol.layout import Naming
from shardrun.job.protocol.runners import read_runners
from shardrun.job.protocol.side_files import SideFiles
from shardrun.job.sinks.sink import Sink
from shardrun.job.sources.source import RunContext, say_set_aside
from shardrun.storage import join

_Inputs = dict[str, list[str]]
"""The names of the selected inputs, by folder."""
_STAMPED_AT_ONCE = 10_000
_IS_SETTLED = True, Standing.VOUCHED


@dataclass
class _Doubts:
    """What a quick look leaves to be looked at closely. Each output is given with its input."""

    made: dict[str, str] = field(default_factory=dict)
    open: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    """Failures that are older than their inputs, or than the model."""
    left_to_others: int = 0
    has_gone: bool = False
    """Whether an open output has records."""
    has_others: bool = False
    """Whether there are records of outputs that this run has not selected."""


class FileCheck:
    def __init__(self, run: RunContext, sink: Sink, naming: Naming) -> None:
        self._run, self._sink, self._naming = run, sink, naming
        self._storage, self._root = run.session.storage, run.root.storage
        self._records = Records(self._storage, run.session.id)
        self._checks = Checks(run.session, run.stopped)

    @property
    def is_needed_first(self) -> bool:
        """A new job has nothing to check, so its first items need not wait for the end of the scan."""
        self._run.read_manifest()
        return bool(self._run.reuse or self._run.manifest.first_format < 3 or self._records.names())

    def check(self, inputs: _Inputs, is_last: bool) -> int | None:
        """Return how many items are left to do, or None if the check is left to the end of the run."""
        if sum(map(len, inputs.values())) <= FEW_FILES and not self._run.session.peers.is_crowded:
            doubts = self._look(inputs, is_last)
            if not (doubts.made or doubts.failed or doubts.has_gone or self._may_gain(doubts)):
                return len(doubts.open) + doubts.left_to_others
        elif not is_last and self._checks.others_are_at_work():
            return None
        names = sum(int(layout.digest("\0".join((folder, *names))), 16) for folder, names in inputs.items())
        return self._checks.share([names, is_last, *self._run.topic], lambda: self._mend(inputs, is_last))

    def _may_gain(self, doubts: _Doubts) -> bool:
        if doubts.has_others and self._run.manifest.epoch:
            return True
        return bool(doubts.open and (doubts.has_others or self._run.reuse or any(self._storage.list(layout.ASIDE))))

    def _look(self, inputs: _Inputs, is_last: bool) -> _Doubts:
        self._run.read_manifest()
        manifest, doubts, unrecorded = self._run.manifest, _Doubts(), list[str]()
        vouching = Vouching(self._records, manifest.usable(manifest))  # first, so that no output seems to have gone
        are_made, failed = self._survey(inputs, vouching)
        standings, others = vouching.answer()
        doubts.has_others = others > 0
        items = chain.from_iterable(zip(repeat(folder), names) for folder, names in inputs.items())
        for item, is_made, standing in compress(
            zip(items, are_made, standings, strict=True), map(_IS_SETTLED.__ne__, zip(are_made, standings, strict=True))
        ):
            output = self._naming.output(name := join(*item))
            (doubts.made if is_made else doubts.failed if output in failed else doubts.open)[output] = name
            doubts.has_gone |= bool(standing and output in doubts.open)
            if is_made and not standing:
                unrecorded.append(output)
        if unrecorded and not is_last and self._has_company():  # their records are on their way
            doubts.left_to_others = len([doubts.made.pop(output) for output in unrecorded])
        is_outlived = self._storage.map(self._is_outlived, doubts.failed.items())
        doubts.failed = dict(compress(doubts.failed.items(), is_outlived))
        return doubts

    def _survey(self, inputs: _Inputs, vouching: Vouching) -> tuple[bytearray, set[str]]:
        """Ask about every input. Return whether each has an output, and the outputs that have failed."""
        are_made, failed = bytearray(), set[str]()
        for folder, survey in self._sink.outputs.survey_each(list(inputs), fresh=True):
            prefix, names = join(folder, ""), inputs[folder]
            step = len(names) if self._root.whole_files else _STAMPED_AT_ONCE  # a bucket is listed for each call
            for some in (names[at : at + step] for at in range(0, len(names), step)):
                self._checks.pause(0)
                outputs = list(self._naming.outputs(some))
                are_made.extend(made := list(map(survey.names.__contains__, outputs)))
                found = iter(stamps(self._root, [prefix + name for name in compress(some, made)]))
                vouching.ask([prefix + name for name in outputs], [next(found) if each else "" for each in made])
                failed.update(
                    prefix + one for one in outputs if survey.failures and layout.stem(one) in survey.failures
                )
        return are_made, failed

    def _has_company(self) -> bool:
        return any(each.is_alive and each.beat.id != self._run.session.id for each in read_runners(self._storage))

    def _is_outlived(self, failure: tuple[str, str]) -> bool:
        (output, item), adoption = failure, Adoption(self._run)
        if not (written := self._storage.info(key := layout.failure_record(output))):
            return False
        try:
            changed = adoption.changed_at(item)
            if max(changed, adoption.moved_at(item), self._run.manifest.recomputed_at) > written.changed:
                return True
        except OSError:
            return False
        seen = Failure.decode(self._storage.peek(key), output).input_changed
        return seen is not None and changed > seen

    def _mend(self, inputs: _Inputs, is_last: bool) -> int:
        doubts, session = self._look(inputs, is_last), self._run.session
        self._judge(doubts)
        if doubts.failed:
            await_outputs(self._storage, session.id, sorted(doubts.failed))
            self._storage.map(self._storage.remove, map(layout.failure_record, doubts.failed))
            doubts.open |= doubts.failed
        forgone = self._note_gone(doubts.open)
        if self._may_gain(doubts):
            selected = {join(folder, one) for folder, names in inputs.items() for one in self._naming.outputs(names)}
            reuse = FileReuse(self._run, self._sink, self._checks, selected)
            restored = list(reuse.restore({one: item for one, item in doubts.open.items() if one not in forgone}))
            census = self._sink.count(dict.fromkeys(restored), fresh=True) if restored else None
            self._run.reused += census.counts.done if census else len(restored)
            for output in restored:
                del doubts.open[output]
            self._put_away(reuse.superseded(), is_awaited=False)
        if session.has_heartbeat:
            self._records.merge()
        return len(doubts.open) + doubts.left_to_others

    def _judge(self, doubts: _Doubts) -> None:
        """Give each output that is current a new last word, and set the others aside."""
        adoption = Adoption(self._run)
        if doubts.made:
            adoption.see_runners()  # before their records, since one may write its last and end in between
        histories = self._await_records(doubts.made)
        outdated, older, current = list[Record](), list[str](), list[Record]()
        manifest = self._run.manifest
        usable, changed = manifest.usable(manifest), list[str]()

        def judge(output: str) -> tuple[Age, Record]:
            return self._age(adoption, output, doubts.made[output], histories.get(output, []), usable)

        for some in self._checks.steps(list(doubts.made)):
            for age, record in read_each(self._storage, judge, some):
                model = usable(record.model, record.is_cut_off)
                if age is Age.OLDER and model:
                    older.append(record.item)
                elif age is not Age.CURRENT or not model:
                    changed += [record.item] if age is not Age.CURRENT else []
                    outdated.append(record if age is Age.CURRENT else Record(*record[:2], after=record.after))
                elif record.stamp:  # one whose input is away, or cannot be read, stays as it is
                    current.append(record._replace(model=model))
        self._checks.require_turn()  # after a freeze, the outputs may be others than those that the records were of
        refuse_older(older)
        if self._run.session.has_heartbeat:
            self._records.add([*current, *(record for record in outdated if record.result)])
        self._put_away([record._replace(after=record.after + bool(record.result)) for record in outdated], True)
        say_set_aside(changed, len(outdated) - len(changed))
        doubts.open |= {record.output: record.item for record in outdated}

    def _await_records(self, outputs: dict[str, str]) -> dict[str, list[Record]]:
        deadline = time.monotonic() + records.INTERVAL + 1
        while len(histories := self._records.histories(outputs) if outputs else {}) < len(outputs):
            if time.monotonic() > deadline or not self._has_company():
                break
            self._checks.pause(0.2)
        return histories

    def _age(
        self, adoption: Adoption, output: str, item: str, history: list[Record], usable: Usable
    ) -> tuple[Age, Record]:
        """Return whether the output was made from its input as that is now, and a record that would say so."""
        manifest, file, unknown = self._run.manifest, self._sink.file_of(output), Record(output, item)
        unknown = unknown._replace(after=len(history))
        if not (written := self._storage.info(file)):
            return Age.DOUBTFUL, unknown
        result = stored_digest(self._storage, file)
        result += SideFiles(self._storage, "", output).seal() if self._run.settings.command else ""
        own = [record for record in history if record.result == result]
        if not own and (last := last_word(history)) and last.result and not adoption.possible_makers(written):
            own = [last]  # the user has edited it
        for record in sorted(own, key=lambda record: not usable(record.model, record.is_cut_off)):
            is_named_alike = record.item == item or not self._run.model.knows_names
            if is_named_alike and (now := is_same(Content(record.stamp, record.content), self._root, item)):
                return Age.CURRENT, record._replace(item=item, stamp=now.stamp, result=result, after=len(history))
        now = content_of(self._root, item)
        is_resized = own and now.stamp and all(size_of(each.stamp) != size_of(now.stamp) for each in own)
        if not (now.digest or now.is_in_doubt or is_resized):
            return Age.CURRENT, unknown._replace(model=own[0].model if own else manifest.id)
        if own or not now.digest:
            return Age.DOUBTFUL, unknown
        is_cut_off, model = self._storage.exists(layout.cut_mark(output)), manifest.model_at(written.modified)
        return adoption.age(item, written), Record(output, item, *now, result, is_cut_off, model, len(history))

    def _put_away(self, outdated: list[Record], is_awaited: bool) -> None:
        """A record comes first, so that no earlier one vouches for whatever is published under the name next."""
        if outdated:
            self._checks.require_turn()
            self._records.add(Record(record.output, record.item, after=record.after) for record in outdated)
            if is_awaited:
                await_outputs(self._storage, self._run.session.id, sorted(record.output for record in outdated))
        for some in self._checks.steps(outdated):
            self._sink.set_aside([record.output for record in some])

    def _note_gone(self, open_items: dict[str, str]) -> set[str]:
        """Record the outputs that someone has removed. Return those of unchanged inputs: they are to be computed."""
        found = self._records.histories(open_items) if open_items else {}
        forgone, notes = set[str](), list[Record]()
        present = dict(zip(found, stamps(self._root, [open_items[output] for output in found]), strict=True))

        def unchanged(output: str) -> Content | None:
            last = last_word(found[output])
            return last and is_same(Content(last.stamp, last.content), self._root, open_items[output], present[output])

        for some in self._checks.steps(list(found)):
            for output, now in zip(some, read_each(self._storage, unchanged, some), strict=True):
                if now:
                    forgone.add(output)
                if not (last := last_word(found[output])) or last.result:
                    stamp, content = now or ("", "")
                    notes.append(Record(output, open_items[output], stamp, content, after=len(found[output])))
        self._records.add(notes)
        return forgone

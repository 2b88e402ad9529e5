"""Look at outputs, and publish them. The promises "whole or absent" and "kept" rest on this file alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from shardrun.job.protocol import layout
from shardrun.storage import Listing, RetryingStorage, join


@dataclass
class Survey:
    """What one listing of a folder in OUT shows. Claims, failures, side files and marks are keyed by `layout.stem`."""

    names: set[str]
    """Every file and folder that is not a placeholder, a failure record or a side file."""
    folders: list[str]
    claims: dict[str, list[int]] = field(default_factory=dict)
    failures: set[str] = field(default_factory=set)
    foreign: set[str] = field(default_factory=set)
    """Outputs that another program has claimed in place."""
    checkpoints: dict[str, list[int]] = field(default_factory=dict)
    """Of pieces, with their numbers."""
    numbered: list[str] = field(default_factory=list)
    """The files and folders beside pieces that may be the results of rows or parts."""
    sides: set[str] = field(default_factory=set)
    cut_marks: set[str] = field(default_factory=set)
    size_marks: dict[str, list[int]] = field(default_factory=dict)

    def cut_off(self) -> list[str]:
        """Return the outputs that hold a result which was cut off."""
        return [name for name in self.names if layout.stem(name) in self.cut_marks] if self.cut_marks else []

    def finished(self) -> dict[str, str]:
        """Map the stems of placeholders, failure records and size marks to their outputs, where those exist."""
        marked = self.claims.keys() | self.failures | self.size_marks.keys()
        found = {stem: stem for stem in marked & self.names}
        if any(len(stem) == 32 for stem in marked - self.names):  # it may be a long name's digest
            found |= {stem: name for name in self.names if (stem := layout.stem(name)) in marked}
        return found


def subfolders(folder: str, survey: Survey) -> list[str]:
    """The paths of those that may hold outputs."""
    return [path for name in survey.folders if (path := join(folder, name)) not in (layout.HOME, "lost+found")]


class Surveyor(ABC):
    def __init__(self, storage: RetryingStorage) -> None:
        self._storage = storage

    @abstractmethod
    def surveys(self, folder: str, fresh: bool = False) -> Iterable[Survey]:
        """List a folder now, and give one or more surveys that together cover it. The first shows any `HOME`."""

    def surveys_if(self, folder: str, enters: Callable[[str, Survey], bool]) -> Iterable[Survey]:
        surveys = iter(self.surveys(folder))
        return chain([first], surveys) if enters(folder, first := next(surveys)) else ()

    def survey_each(self, folders: Sequence[str], fresh: bool = False) -> Iterator[tuple[str, Survey]]:
        step = self._storage.raw.parallel
        for at in range(0, len(folders), step):
            some = folders[at : at + step]
            found = zip(some, self._storage.map(lambda each: self.surveys(each, fresh), some), strict=True)
            yield from ((folder, survey) for folder, surveys in found for survey in surveys)

    def walk(self, enters: Callable[[str, Survey], bool] = lambda folder, survey: True) -> Iterator[tuple[str, Survey]]:
        """Survey every folder that `enters` accepts. A caller that removes a name from `folders` is not led into it."""
        waiting = [""]
        while waiting:
            folder = waiting.pop()
            inside = []
            for survey in self.surveys_if(folder, enters):
                yield folder, survey
                inside += subfolders(folder, survey)
            waiting += sorted(inside, reverse=True)


class Outputs(Surveyor):
    def __init__(self, storage: RetryingStorage, runner: str) -> None:
        super().__init__(storage)
        self._runner = runner

    def surveys(self, folder: str, fresh: bool = False) -> list[Survey]:
        return [self.survey(folder, fresh)]

    def survey(self, folder: str, fresh: bool = False) -> Survey:
        return self.survey_of(folder, self._storage.list(folder, fresh))

    def survey_of(self, folder: str, listing: Listing) -> Survey:
        files, folders = listing
        survey = Survey({*files, *folders}, folders)
        kinds = {"failed": survey.failures, "side": survey.sides, "cut-off": survey.cut_marks}
        for name in [name for name in files if name[0] == "."]:
            if marker := layout.MARKER.fullmatch(name):
                survey.names.remove(name)
                if marker["kind"]:
                    kinds[marker["kind"]].add(marker["stem"])
                elif marker["gib"]:
                    survey.size_marks.setdefault(marker["stem"], []).append(int(marker["gib"]))
                else:
                    survey.claims.setdefault(marker["stem"], []).append(int(marker["number"] or 1))
        if survey.sides:
            survey.names = {name for name in survey.names if layout.stem(name) not in survey.sides}
            survey.folders = [name for name in folders if name in survey.names]
        return survey

    def exists(self, output: str) -> bool:
        return self._storage.exists(output)

    def must_wait(self, name: str, survey: Survey) -> bool:
        """Whether the last item of a folder cannot be claimed yet, since it is made from the others' outputs."""
        return False

    def occupy(self, output: str, taking_over: bool) -> bool:
        """Tell other programs that the output is being made. Return False if one of them was first."""
        return True

    def save(self, output: str) -> None:
        """Leave what is finished of an output for its next owner."""

    def vacate(self, output: str) -> None:
        """Called before a claim is given up: undo `occupy`."""

    def publish(self, draft: str, output: str, number: int) -> bool:
        """Make a flushed draft the output, and end claim `number`. Return False if another result was there first."""
        first = self._install(draft, output)
        for each in range(number, 0, -1):
            self._storage.remove_if_allowed(layout.placeholder(output, each))
        return first

    def _install(self, draft: str, output: str) -> bool:
        return self._storage.publish(draft, output)

    def sweep(self, folder: str, survey: Survey) -> None:
        """Remove the placeholders, failure records and size marks of items that have outputs, whoever made them."""
        void = []
        for stem, name in survey.finished().items():
            output = join(folder, name)
            void += [layout.placeholder(output, number) for number in survey.claims.pop(stem, ())]
            void += [layout.size_mark(output, gib) for gib in survey.size_marks.pop(stem, ())]
            if stem in survey.failures:
                survey.failures.remove(stem)
                void.append(layout.failure_record(output))
        self._storage.map(self._storage.remove_if_allowed, sorted(void))

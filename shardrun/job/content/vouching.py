"""Find the outputs that the records vouch for, in little memory: as hashes, in arrays, and a share at a time."""

import enum
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

from shardrun.job.content.records import Records, Usable

_IN_A_SHARE, _MOST_SHARES = 100_000, 16


class Standing(enum.IntEnum):
    UNRECORDED = 0
    RECORDED = 1
    VOUCHED = 2
    """Its last word is of a usable model, and has the input's present stamp."""


class Vouching:
    def __init__(self, records: Records, usable: Usable) -> None:
        self._owners, self._records, self._words, self._outputs, self._stamps = (array("q") for _ in range(5))
        for batch in records.batches():
            outputs, _, stamps, _, _, are_cut_off, models, afters = batch
            if not all(usable(*kind) for kind in set(zip(models, are_cut_off, strict=True))):
                afters = [at if usable(*kind) else -1 for at, *kind in zip(afters, models, are_cut_off, strict=True)]
            self._owners.extend(owners := list(map(hash, outputs)))
            self._records.extend(map(hash, zip(*batch, strict=True)))
            self._words.extend(map(hash, zip(owners, map(hash, stamps), afters, strict=True)))

    def ask(self, outputs: Sequence[str], stamps: Iterable[str]) -> None:
        self._outputs.extend(map(hash, outputs))
        self._stamps.extend(map(hash, stamps))

    def answer(self) -> tuple[bytearray, int]:
        """Return the standing of each output that was asked about, and how many others have records."""
        standings, recorded = bytearray(len(self._outputs)), 0
        shares = min(1 + len(self._owners) // _IN_A_SHARE, _MOST_SHARES)
        for ours, asked in zip(_masks(self._owners, shares), _masks(self._outputs, shares), strict=True):
            # As in a history, equal records count once.
            counts = Counter(dict(compress(zip(self._records, self._owners, strict=True), ours)).values())
            words = set(compress(self._words, ours))
            recorded += len(counts)
            for at in compress(range(len(standings)), asked):
                if count := counts.get(output := self._outputs[at]):
                    standings[at] = 1 + (hash((output, self._stamps[at], count - 1)) in words)
        return standings, recorded - len(standings) + standings.count(Standing.UNRECORDED)


def _masks(hashes: "array[int]", shares: int) -> Iterator[bytes]:
    """Yield for each share a byte for each hash, which says whether it is in that share."""
    some_bits = hashes.tobytes()[:: hashes.itemsize]
    return (some_bits.translate(bytes(byte % shares == share for byte in range(256))) for share in range(shares))

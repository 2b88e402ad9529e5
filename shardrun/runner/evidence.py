"""What the failure policy knows of one slot. It is kept when the slot's worker is restarted."""

import enum
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from shardrun.job.protocol.failures import Failure
from shardrun.worker.messages import Failed, Ticket

STREAK = 20
PROBES = 8
"""How many items are tried before a machine on which nothing has worked is given up."""
_CRASH_WEIGHT = 5
"""A crash counts as several failures, since each costs a loading of the model."""


class Health(enum.Enum):
    TRUSTED = "it holds no failure"
    DOUBTED = "it holds failures, and takes work: a later success will confirm them"
    SUSPECT = "it has had a streak of failures, and runs only a canary or probes"
    RETESTING = "a canary failed in a process that had worked, and is repeated in a new one"
    RETIRED = "it is used no more"


class Held(NamedTuple):
    """A failure that is not recorded yet. Its item stays claimed."""

    ticket: Ticket
    failed: Failed

    @property
    def weight(self) -> int:
        """How many failures it counts as. Doubt of the network calls for probes, however few parts have raised it."""
        return PROBES if self.failed.doubts_network else max(1, self.failed.parts)


@dataclass(eq=False)
class Evidence:
    device: str
    held: list[Held] = field(default_factory=list)
    crashes: int = 0
    streak: int = STREAK
    """How many failures make it suspect. Fewer do once its program, whose starts are dear, has handed work back."""
    fatal_rows: int = 0
    """Rows that have killed a worker since any was seen to pass."""
    crashed_piece: int | None = None
    """The ticket of the latest of those."""
    last_failure: Failure = Failure("", "")
    healthy_at: float = -math.inf
    """When its latest success began. That confirms earlier failures only."""
    process_has_succeeded: bool = False
    passed: str = ""
    """The item of its latest success."""
    too_large: set[str] = field(default_factory=set)
    """Canaries that did not fit, and that a larger GPU may have made."""
    probes: list[Ticket] | None = None
    """Those still to be tried. None until they are requested."""
    awaits_probes: bool = False
    verdict: Health | None = None
    """RETESTING or RETIRED. The other states follow from the counts."""

    @property
    def failures(self) -> int:
        return self.fatal_rows + sum(held.weight for held in self.held)

    @property
    def health(self) -> Health:
        if self.failures + _CRASH_WEIGHT * self.crashes >= self.streak:
            return self.verdict or Health.SUSPECT
        return self.verdict or (Health.DOUBTED if self.held else Health.TRUSTED)

    def take_confirmed(self) -> list[Held]:
        confirmed = [held for held in self.held if held.failed.at <= self.healthy_at]
        self.held = [held for held in self.held if held.failed.at > self.healthy_at]
        return confirmed

    def take_too_large(self, largest: int) -> list[Held]:
        """Take what lacked memory, if a GPU of `largest` GiB has more, or if one had when its ticket was given out."""
        taken = [
            held
            for held in self.held
            if (gib := held.failed.failure.gpu_gib) and (gib < largest or held.ticket.may_wait)
        ]
        self.held = [held for held in self.held if held not in taken]
        return taken

    def take_all(self) -> list[Held]:
        held, self.held, self.crashes, self.streak, self.verdict = self.held, [], 0, STREAK, None
        return held

    def take_probes(self) -> list[Ticket]:
        probes, self.probes = self.probes or [], self.probes and []
        return probes

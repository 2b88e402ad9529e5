"""The workers that share a device because the runner chose so: adding them, dividing cores, and taking them away."""

from collections.abc import Callable

from shardrun.devices import Device
from shardrun.runner.placement import Place
from shardrun.runner.slot import Slot, SlotState
from shardrun.util.logs import log
from shardrun.worker.messages import Share

Scale = Callable[[Place, int, int | None], list[Place]]
"""See `Hardware.scale`."""

_SETTLED = 1.0
"""After so many seconds a worker's pace is known, and one that is still idle is not just between two claims."""
_LOADS_TO_REPAY = 3


class DeviceSharing:
    """Each method is given a slot, and the `others` on its device."""

    def __init__(self, scale: Scale) -> None:
        self._scale = scale
        self._scaled: set[Device] = set()
        self._cores = 0
        """Of a CPU that is shared."""
        self._waiting: list[Place] = []

    def further_places(self, slot: Slot, unclaimed: int | None = None) -> list[Place]:
        """Where to start more workers beside one that has loaded the model."""
        assert slot.model
        if places := self._scale(slot.place, slot.model.resident_bytes, unclaimed):
            self._cores, slot.place = slot.place.placement.threads, places[0]
            self._scaled.add(slot.place.device)
        return places[1:]

    def shares_cores(self, slot: Slot) -> bool:
        return not slot.place.device.is_gpu and slot.place.device in self._scaled

    def share_cores(self, slots: list[Slot], unclaimed: int) -> list[Place]:
        """For a CPU: return where to start more workers now."""
        first = slots[0] if len(slots) == 1 and slots[0].state is SlotState.READY else None
        if first and not (first.place.device.is_gpu or self._waiting) and first.seconds_in_state >= _SETTLED:
            lasts = unclaimed > _LOADS_TO_REPAY * first.load_seconds * first.per_second()
            if lasts and (places := self.further_places(first, unclaimed)):
                self._waiting = places
                self.send_share(first, [])
        if not self._waiting:
            self._divide_cores(slots)
        # Threads that outnumber the cores spin while they wait for each other, so the first must give up its own.
        elif first and first.threads == first.place.placement.threads:
            places, self._waiting = self._waiting, []
            return places
        return []

    def _divide_cores(self, slots: list[Slot]) -> None:
        """Among the workers that have work, so that the last long items do not leave most of the CPU idle."""
        busy = [slot for slot in slots if self.shares_cores(slot) and slot.idle_for < _SETTLED]
        for at, slot in enumerate(busy):
            if (threads := max(1, (self._cores + len(busy) - 1 - at) // len(busy))) != slot.place.placement.threads:
                slot.place = slot.place.with_threads(threads)
                self.send_share(slot, [each for each in slots if each is not slot])

    def send_share(self, slot: Slot, others: list[Slot]) -> None:
        if slot.worker and slot.state is SlotState.READY and slot.place.device in self._scaled:
            slot.worker.send(Share(slot.place.placement.threads, any(each.worker for each in others)))

    def make_room(self, slot: Slot, others: list[Slot]) -> list[Slot]:
        """Return the slots to retire: no item may lack memory because of workers that the user did not ask for."""
        leaving = [each for each in others if not each.is_retired]
        if leaving:
            log.info("An item does not fit beside the other workers of %s, so it keeps one.", slot.place.device.label)
        threads = sum(each.place.placement.threads for each in (slot, *leaving))
        slot.place = slot.place.with_threads(min(threads, self._cores) if self.shares_cores(slot) else threads)
        self.send_share(slot, others)
        return leaving

"""Choose the devices of one run from --gpus, the environment and the machine."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from shardrun.devices.device import CPU, Device, Grant
from shardrun.devices.idle import Use, describe_process
from shardrun.devices.nvml import Machine, survey
from shardrun.devices.request import GpuRequest
from shardrun.devices.reserve import Reservation
from shardrun.devices.visible import VARIABLE, matching, permitted
from shardrun.errors import UsageError, printable
from shardrun.util.logs import log


@dataclass
class Choice:
    """The devices to run on, at least one. They stay reserved for as long as this object is kept."""

    devices: list[Device]
    _reservations: list[Reservation] = field(default_factory=list, repr=False)

    def release(self) -> None:
        while self._reservations:
            self._reservations.pop().release()


@dataclass(frozen=True)
class Busy:
    """No GPU is idle now. Ask again later."""

    message: str


def choose_devices(
    request: GpuRequest | None, *, require_gpu: bool, grant: Grant, per_worker: int = 1
) -> Choice | Busy:
    """Choose without waiting. `request` is None when --gpus was not given; only `idle` can be answered with Busy.

    The number of GPUs that are chosen is a multiple of `per_worker`.
    """
    needed_by = "--gpus-per-worker" if per_worker > 1 else None
    if require_gpu:
        needed_by = "--require-gpu"
    if request and request.kind == "none":
        if needed_by:
            raise UsageError(f"--gpus none and {needed_by} contradict each other.\nLeave one of them out.")
        return Choice([CPU])
    machine = survey()
    candidates = permitted(machine, grant, os.environ)
    if request is None and candidates and names_no_gpu(grant):
        cause = f"the scheduler ({grant.scheduler}) named none for this job, and those here may be other people's"
        return _without_gpu(cause, needed_by, "Ask it for a GPU, or say which to use with --gpus (all, idle, 0,2).")
    if request and request.kind == "named":
        named = [each for name in request.names for each in _find(name, candidates, machine, grant)]
        candidates = list(dict.fromkeys(named))
    usable = _usable(candidates, machine)
    if not usable:
        cause = "; ".join(_faults(candidates)) or _why_none(machine, grant)
        if request and request.kind == "named":
            names = ",".join(request.names)
            raise UsageError(f"--gpus {names} cannot be used: {cause}.\nChoose another GPU, or --gpus none.")
        return _without_gpu(cause, needed_by)
    _check_groups(usable, request.count if request else None, per_worker)
    if request and request.kind == "idle":
        if any(each.index is None for each in usable):
            raise _unidentified_error("idle", machine)
        return _take_idle(usable, request.count, per_worker)
    if spare := len(usable) % per_worker:
        labels = ", ".join(each.label for each in usable[-spare:])
        _warn_once(f"--gpus-per-worker {per_worker} leaves {labels} unused.")
    return _take_all(usable[: len(usable) - spare])


def _check_groups(usable: list[Device], most: int | None, per_worker: int) -> None:
    if per_worker > 1 and any(each.pin.startswith("MIG-") for each in usable):
        raise UsageError("--gpus-per-worker cannot join MIG instances, since a process can use only one of them.")
    if (count := min(len(usable), most or len(usable))) < per_worker:
        raise UsageError(f"--gpus-per-worker {per_worker} needs that many GPUs, and this run may use {count}.")


def _warn_once(message: str) -> None:
    # The whole text is the template, so that each distinct notice shows once however often a waiting runner asks.
    log.warning(message, extra={"once": True})


def names_no_gpu(grant: Grant) -> bool:
    """Whether this is a scheduler's job that can see all of the machine's GPUs, and was given none by name."""
    return bool(grant.scheduler) and not grant.isolated and grant.gpus is None and VARIABLE not in os.environ


def _without_gpu(cause: str, needed_by: str | None, fix: str = "") -> Choice:
    if needed_by:
        fix = fix or f"Run where there is one, or leave out {needed_by} to use the CPU."
        raise UsageError(f"No GPU can be used: {cause}.\n{fix}")
    _warn_once(f"No GPU, so using the CPU: {cause}. {fix}".rstrip())
    return Choice([CPU])


def describe_limits(grant: Grant) -> str:
    """Describe what restricts the choice of GPUs."""
    limits = [f"{VARIABLE}={os.environ[VARIABLE]!r}"] if VARIABLE in os.environ else []
    if grant.gpus is not None:
        limits.append(f"the scheduler's grant ({printable(','.join(grant.gpus)) or 'none'})")
    return " and ".join(limits)


def _why_none(machine: Machine, grant: Grant) -> str:
    if not machine.gpus:
        return machine.problem or "the NVIDIA driver lists none"
    return "; ".join([f"none is within {describe_limits(grant)}", *_faults(machine.gpus)])


def _faults(candidates: Sequence[Device]) -> list[str]:
    return [f"{each.label} {each.problem}" for each in candidates if each.problem]


def _usable(candidates: list[Device], machine: Machine) -> list[Device]:
    usable = [each for each in candidates if not each.problem]
    if usable:
        # A lost GPU has no UUID to tell whether an inherited list meant it.
        lost = [gpu for gpu in machine.gpus if not gpu.pin and os.environ.get(VARIABLE, "").startswith("GPU-")]
        for fault in _faults([*candidates, *lost]):
            _warn_once(f"{fault}; going on without it.")
        if machine.problem:
            _warn_once(f"Using the GPUs named for this job without checking them: {machine.problem}.")
    return usable


def _find(name: str, candidates: list[Device], machine: Machine, grant: Grant) -> list[Device]:
    # CUDA_VISIBLE_DEVICES has CUDA's numbers and --gpus has nvidia-smi's, so numbers are compared only without NVML.
    as_inherited = [each for each in candidates if each.index is None and each.pin == name]
    if as_inherited and (machine.problem or not name.isdecimal()):
        return as_inherited
    if machine.problem and candidates:
        raise _outside_error(name, candidates, grant)
    units = _one_gpu(name, machine, grant).units
    if inside := [each for each in candidates if each in units]:
        return inside
    if any(each.index is None for each in candidates):
        raise _unidentified_error(name, machine)
    raise _outside_error(name, candidates, grant)


def _one_gpu(name: str, machine: Machine, grant: Grant) -> Device:
    matches = matching(name, machine)
    if len(matches) == 1:
        return matches[0]
    if matches:
        labels = ", ".join(gpu.label for gpu in matches)
        raise UsageError(f"--gpus {name} could be any of {labels}.\nGive more of the UUID; nvidia-smi -L lists them.")
    if not machine.gpus:
        raise UsageError(f"--gpus {name} names a GPU, but {_why_none(machine, grant)}.\nUse --gpus none for the CPU.")
    numbers = "; ".join([",".join(str(gpu.index) for gpu in machine.gpus), *_faults(machine.gpus)])
    raise UsageError(
        f"--gpus {name} is not a GPU of this machine, which has {numbers}.\n"
        "Give numbers or UUIDs from nvidia-smi -L; for a count, use --gpus idle:N."
    )


def _outside_error(name: str, candidates: list[Device], grant: Grant) -> UsageError:
    inside = ", ".join(each.label for each in candidates)
    fix = f"Choose among {inside}, or leave out --gpus." if inside else "No GPU is within it: widen it, or use the CPU."
    return UsageError(f"--gpus {name} is outside {describe_limits(grant)}.\n{fix}")


def _unidentified_error(request: str, machine: Machine) -> UsageError:
    if machine.problem:
        return UsageError(f"--gpus {request} needs to look at the GPUs, but {machine.problem}.\nLeave out --gpus.")
    return UsageError(
        f"--gpus {request} needs to know which GPUs {VARIABLE}={os.environ[VARIABLE]!r} means, and here only CUDA does."
        "\nLeave out --gpus, put UUIDs in the variable, or (without MIG) set CUDA_DEVICE_ORDER=PCI_BUS_ID."
    )


def _take_all(usable: list[Device]) -> Choice:
    """Take the GPUs even if they are in use, and reserve those that can be, so that `idle` jobs keep off them."""
    reservations = [Reservation(each) for each in usable if each.index is not None]
    for reservation in reservations:
        with suppress(OSError):
            reservation.acquire()
    return Choice(usable, reservations)


def _take_idle(devices: list[Device], count: int | None, per_worker: int) -> Choice | Busy:
    """Take up to `count` idle GPUs. Settling for fewer means that no job holds one GPU while it waits for another."""
    uses = {device: Use.of(device) for device in devices}
    holders = {device: str(use) for device, use in uses.items() if not use.is_idle}
    taken: dict[Device, Reservation] = {}
    # The emptiest first, which leaves the one that drives a display until last.
    for device in sorted((each for each in devices if each not in holders), key=lambda each: uses[each].memory):
        if len(taken) == count:
            break
        reservation = Reservation(device)
        if holder := _reserve(reservation):
            holders[device] = holder
        else:
            taken[device] = reservation
    while len(taken) % per_worker:
        taken.popitem()[1].release()
    if not taken:
        waiting = "Waiting for an idle GPU." if per_worker == 1 else f"Waiting for {per_worker} idle GPUs."
        return Busy("\n".join([waiting, *(f"  {each.label}: {holders.get(each, 'idle')}" for each in devices)]))
    if count and len(taken) < count:
        _warn_once(f"--gpus idle:{count} found {len(taken)} idle of {len(devices)}; going on with that.")
    return Choice([device for device in devices if device in taken], list(taken.values()))


def _reserve(reservation: Reservation) -> str | None:
    """Return who holds the reservation, or None if we may go ahead."""
    try:
        if reservation.acquire():
            return None
    except OSError as error:
        _warn_once(
            f"Cannot reserve GPUs in {reservation.folder} ({error.strerror or error}), so a job that starts at the "
            "same moment may take the same ones. Remove it, or make it a folder of mode 777."
        )
        return None
    pid = reservation.holder()
    return "reserved by another shardrun" + (f", {describe_process(pid)}" if pid else "")

"""Which GPUs this process may use: those within both CUDA_VISIBLE_DEVICES and the scheduler's grant."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

from shardrun.devices.device import Device, Grant
from shardrun.devices.nvml import Machine

VARIABLE = "CUDA_VISIBLE_DEVICES"


def permitted(machine: Machine, grant: Grant, environ: Mapping[str, str]) -> list[Device]:
    """Return the GPUs and MIG instances that may be used, broken ones included."""
    if VARIABLE in environ:
        entries = _entries(environ[VARIABLE])
        if renumbered := _renumbered(entries, grant, machine):
            return [unit for gpu in renumbered for unit in gpu.units]
        found = _inherited(machine, entries, environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID")
    elif machine.problem:
        return [_unidentified(name, machine) for name in grant.gpus or ()]
    else:
        found = machine.units
    # A cgroup that hides the other GPUs also renumbers these, so the scheduler's numbers no longer apply.
    if grant.gpus is None or machine.problem or _is_whole_machine(grant.gpus, machine):
        return found
    granted = {unit for name in grant.gpus for gpu in matching(name, machine) for unit in gpu.units}
    return [each for each in found if each in granted or (each.index is None and each.pin in grant.gpus)]


def matching(name: str, machine: Machine) -> list[Device]:
    """Return what a number from nvidia-smi, or the beginning of a UUID, could mean."""
    if name.isdecimal():
        return [gpu for gpu in machine.gpus if gpu.index == int(name)]
    return [each for gpu in machine.gpus for each in (gpu, *gpu.members) if each.pin.startswith(name)]


def _is_whole_machine(names: Sequence[str], machine: Machine) -> bool:
    return all(name.isdecimal() for name in names) and len(set(names)) == len(machine.gpus)


def _renumbered(entries: list[str], grant: Grant, machine: Machine) -> list[Device]:
    """Return the GPUs meant by a list of the node's numbers that CUDA cannot read, since a cgroup has renumbered them.

    Torque does that: a job that is given GPU 2 sees only a GPU 0, and has CUDA_VISIBLE_DEVICES=2.
    """
    if not (grant.gpus and _is_whole_machine(grant.gpus, machine) and set(entries) <= set(grant.gpus)):
        return []
    if all(int(entry) < len(machine.gpus) for entry in entries):
        return []
    by_number = dict(zip(sorted(set(grant.gpus), key=int), machine.gpus, strict=True))
    return [by_number[entry] for entry in entries]


def _entries(value: str) -> list[str]:
    """Split the variable as CUDA does: the first entry sets the kind, a bad one ends the list, a repeat voids it."""
    words = value.split(",")
    if value.startswith(("GPU-", "MIG-")):
        entries = list(takewhile(lambda word: word.startswith(value[:4]), words))
    else:
        numbers = takewhile(bool, (re.match(r"\s*\+?([0-9]{1,9})", word) for word in words))
        entries = [str(int(number[1])) for number in numbers if number]
    return entries if len(set(entries)) == len(entries) else []


def _inherited(machine: Machine, entries: list[str], pci_order: bool) -> list[Device]:
    if machine.problem:
        return [_unidentified(entry, machine) for entry in entries]
    if entries and entries[0].isdecimal():
        return _by_number(machine, [int(entry) for entry in entries], pci_order)
    return _by_uuid(machine, entries)


def _by_number(machine: Machine, numbers: list[int], pci_order: bool) -> list[Device]:
    units = machine.units
    numbers = list(takewhile(lambda number: number < len(units), numbers))
    # CUDA counts the fastest first and breaks ties in NVML's order. It counts MIG instances in a way of its own.
    alike = len({gpu.name for gpu in machine.gpus if gpu.pin}) <= 1
    partitioned = any(gpu.members for gpu in machine.gpus)
    if not partitioned and (pci_order or alike or len(numbers) == len(units)):
        return [units[number] for number in numbers]
    return [_unidentified(str(number), machine) for number in numbers]


def _by_uuid(machine: Machine, entries: list[str]) -> list[Device]:
    found: list[Device] = []
    for entry in entries:
        matches = matching(entry, machine)
        if len(matches) == 1:
            found.append(matches[0].units[0])  # given a partitioned GPU, CUDA takes one instance of it
        elif not matches and entry.startswith("MIG-"):  # such as the older spelling, MIG-GPU-…/1/0
            found.append(_unidentified(entry, machine))
        elif not matches and not all(gpu.pin for gpu in machine.gpus):
            continue  # it may be a lost GPU's, and a worker pinned to one of the later entries never sees it
        else:
            break
    return found if len(set(found)) == len(found) else []


def _unidentified(entry: str, machine: Machine) -> Device:
    """Describe an entry that cannot be matched to one GPU. It is passed on to CUDA unchanged."""
    return Device(f"cuda {entry[:12]}", entry, "unidentified GPU", exclusive=any(gpu.exclusive for gpu in machine.gpus))

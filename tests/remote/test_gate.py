"""The gate's decisions, with every time passed in."""

import heapq
import itertools
import math
import random
from functools import partial

import pytest

from shardrun.errors import DroppedError, ServerError, UnavailableError, UnprovenError
from shardrun.remote.gate import Call, Gate, Step
from shardrun.remote.hosts import AT_ONCE_PER_HOST, AllHosts, Host

BUSY, FAULT, DROP = UnavailableError("Busy."), ServerError("Oops."), DroppedError("No reply.")


def fail(gate, call, error, now):
    gate.start(call, now)
    gate.release(call)
    return gate.on_failure(call, error, now)


def answer(gate, now, times=1):
    for _ in range(times):
        gate.on_answer(Call("good", began=now), now)


def suspect(gate, now=0):
    call = Call(None)
    assert [fail(gate, call, FAULT, now) for _ in range(3)] == [Step(0.25), Step(0.5), Step(0)]
    return call


def test_pauses_double_until_there_is_an_answer():
    gate, now, pauses = Gate(8, 8), 0, []
    for _ in range(8):
        fail(gate, Call(None), BUSY, now)
        fail(gate, Call(None), BUSY, now)  # it was in flight beside the first, and is no further evidence
        assert (gate.has_room(gate.paused_until - 0.01), gate.has_room(gate.paused_until)) == (False, True)
        pauses.append(gate.paused_until - now)
        now = gate.paused_until
    assert (pauses, gate.limit.calls) == ([0.25, 0.5, 1, 2, 4, 8, 8, 8], 1)
    answer(gate, now)
    fail(gate, Call(None), BUSY, now)
    assert gate.paused_until == now + 0.25


@pytest.mark.parametrize(("asked", "pause"), [(30, 30), ("30", 30), (0, 0.05), (-5, 0.05), (math.nan, 0.05)])
def test_it_pauses_as_long_as_it_is_asked_to(asked, pause):
    fail(gate := Gate(8, 8), Call(None), UnavailableError("Busy.", asked), 0)
    assert gate.paused_until == pause


@pytest.mark.parametrize(("asked", "words"), [(7200, "2h00m"), (math.inf, "")])
def test_a_pause_beyond_its_patience_makes_it_give_up_at_once(asked, words):
    with pytest.raises(UnavailableError, match=f"Busy.\nIt asks to wait {words}"):
        fail(Gate(8, 8), Call(None), UnavailableError("Busy.", asked), 0)


def test_patience_counts_from_the_first_refusal_after_any_reply():
    gate, call = Gate(8, 8), Call(None)
    fail(gate, call, BUSY, 0)
    gate.on_reply(Call(None))
    fail(gate, call, BUSY, 200)
    fail(gate, call, BUSY, 490)
    with pytest.raises(UnavailableError, match=r"Waited 5m00s\. Nothing was blamed"):
        fail(gate, call, BUSY, 500)


def test_a_fault_neither_pauses_the_others_nor_lowers_the_limit():
    fail(gate := Gate(8, 8), Call(None), FAULT, 0)
    assert (gate.has_room(0), gate.limit.calls) == (True, 8)


def test_a_suspect_waits_for_the_calls_in_flight_and_keeps_the_rest_waiting_until_it_is_blamed():
    gate = Gate(8, 8, proofs=3)
    gate.start(slow := Call(None), 0)
    gate.join(other := Call(None))
    gate.join(call := suspect(gate))
    assert (gate.has_room(1), gate.next_call(1)) == (False, None)
    gate.release(slow)
    assert (gate.next_call(1), gate.next_call(1)) == (call, None)
    for _ in range(2):
        assert (fail(gate, call, FAULT, 1), gate.next_call(1)) == (Step(witness=gate), None)
        assert gate.on_probe(call, gate, None, 1) == Step()
    fail(gate, call, FAULT, 1)
    with pytest.raises(ServerError, match="Oops"):
        gate.on_probe(call, gate, None, 1)
    gate.forget(call)
    assert gate.next_call(1) is other


@pytest.mark.parametrize("error", [FAULT, DROP, BUSY])
def test_a_probe_that_fails_takes_back_the_proofs_and_pauses(error):
    call = suspect(gate := Gate(8, 8))
    for outcome in (None, error):
        fail(gate, call, FAULT, 0)
        gate.on_probe(call, gate, outcome, 0)
    assert (call.proofs, gate.has_room(0), gate.has_room(1)) == (0, False, True)


def test_a_probe_that_fails_clears_the_other_suspects_too():
    gate = Gate(8, 8)
    call, _ = suspect(gate), suspect(gate)
    gate.on_probe(call, gate, FAULT, 0)
    assert gate.has_room(1)


def test_after_a_long_run_of_refusals_a_hosts_probe_keeps_its_place_through_a_pause():
    answer(host := Host(AllHosts()), 0, times=20)
    fail(host, call := Call(None), BUSY, 0)
    fail(host, Call(None), BUSY, 31)
    assert (fail(host, call, BUSY, 31), host.running) == (Step(witness=host), {call})


def test_a_failure_that_cannot_be_probed_takes_back_the_proofs():
    host, other, call = Host(network := AllHosts()), Host(network), Call(None)
    answer(other, 0)
    host.on_probe(call, fail(host, call, FAULT, 0).witness, None, 1)
    for _ in range(20):
        host.join(Call(None))
    assert (call.proofs, fail(host, call, FAULT, 2).witness, call.proofs) == (1, None, 0)


def test_a_host_that_the_job_depends_on_is_its_own_witness_and_another_only_for_a_while():
    network = AllHosts()
    major, minor, unknown, other = (Host(network) for _ in range(4))
    answer(major, 0, times=20), answer(minor, 0), answer(other, 0)
    witnesses = [[fail(host, Call(None), FAULT, now).witness for host in (major, minor, unknown)] for now in (1, 32)]
    assert witnesses == [[major, minor, other], [major, other, other]]


def test_a_long_dead_host_does_not_make_a_short_outage_of_the_network_end_the_run():
    dead, other, call = Host(network := AllHosts()), Host(network), Call(None)
    answer(other, 0)
    fail(dead, Call(None), FAULT, 0)
    fail(dead, call, FAULT, 1000)
    dead.on_probe(call, other, FAULT, 1001)
    with pytest.raises(UnavailableError):
        dead.on_probe(call, other, FAULT, 1302)


def test_a_host_gets_all_its_downloads_again_after_a_pause():
    answer(host := Host(AllHosts()), 0, times=20)
    fail(host, Call(None), BUSY, 0)
    for _ in range(256):
        host.join(Call(None))
    assert [len(list(iter(partial(host.next_call, now), None))) for now in (0, 1)] == [0, AT_ONCE_PER_HOST]


def test_the_rows_of_a_minor_host_that_stays_busy_are_blamed():
    host, other = Host(network := AllHosts()), Host(network)
    answer(other, 0)
    fail(host, Call(None), BUSY, 0)
    with pytest.raises(ServerError, match="Busy"):
        fail(host, Call(None), BUSY, 31)


def test_a_host_that_refuses_and_then_hangs_is_given_up_on_in_time():
    answer(host := Host(AllHosts()), 0, times=20)
    fail(host, Call(None), BUSY, 0)
    for _ in range(256):
        host.join(Call(None))
    call, *_ = iter(partial(host.next_call, 1), None)
    assert fail(host, call, FAULT, 290).witness is host
    host.join(call, is_probe=True)
    assert host.next_call(290) is call
    with pytest.raises(UnavailableError):
        host.on_probe(call, host, FAULT, 320)


def test_with_no_answer_from_anywhere_a_fault_is_unproven_sooner_than_a_refusal():
    fail(broken := Host(AllHosts()), Call(None), FAULT, 0)
    fail(busy := Host(AllHosts()), Call(None), BUSY, 0)
    fail(busy, Call(None), BUSY, 31)
    for host, error, now in ((broken, FAULT, 31), (busy, BUSY, 301)):
        with pytest.raises(UnprovenError):
            fail(host, Call(None), error, now)


def simulate(gate, items, outcome_of, seconds_of):
    """Do as the gate says, checking its limits. Return each item's fate, and the time when it gave up, if it did."""
    events, serials, now = [], itertools.count(), 0.0
    fresh, fates, probing = list(items), {}, set()

    def later(seconds, kind, call):
        heapq.heappush(events, (now + seconds, next(serials), kind, call))

    while len(fates) < len(items):
        while (call := gate.next_call(now)) or (fresh and gate.has_room(now)):
            if call is None:
                gate.start(call := Call(fresh.pop(0)), now)
            assert now >= gate.paused_until and len(gate.running) <= gate.limit.calls <= 16
            later(seconds_of(), "end", call)
        if gate.paused_until > now and (not events or events[0][0] > gate.paused_until):
            now = gate.paused_until
            continue
        now, _, kind, call = heapq.heappop(events)  # there is always something to wait for
        if kind == "join":
            gate.join(call, call in probing)
            continue
        gate.release(call)
        error = outcome_of(None if call in probing else call.request, now)
        try:
            if call in probing:
                probing.remove(call)
                step = gate.on_probe(call, gate, error, now)
            elif error:
                step = gate.on_failure(call, error, now)
            else:
                gate.on_answer(call, now), gate.forget(call)
                fates[call.request] = "answered"
                continue
        except UnavailableError:
            return fates, now
        except ServerError:
            assert isinstance(gate, Host) or call.beside == 0
            gate.forget(call)
            fates[call.request] = "blamed"
            continue
        if step.witness:
            probing.add(call)
        later(*((seconds_of(), "end") if call in gate.running else (step.wait, "join")), call)
    assert not (gate.running or gate.waiting)
    return fates, None


@pytest.mark.parametrize("kind", ["engine", "host"])
def test_whatever_the_outage_only_bad_items_are_blamed_and_only_a_long_one_ends_the_run(kind):
    for seed in range(150):
        chance = random.Random(seed)
        gate = Gate(chance.randint(1, 16), 16) if kind == "engine" else Host(AllHosts())
        answer(gate, 0, times=20)
        bad = {item: chance.choice([FAULT, DROP] if kind == "engine" else [FAULT]) for item in range(0, 60, 17)}
        start, length = chance.uniform(0, 6), chance.choice([0, chance.uniform(0, 5), chance.uniform(5, 250), math.inf])
        errors = [FAULT, BUSY, UnavailableError("Busy.", chance.uniform(0, 20)), *([DROP] if kind == "engine" else [])]
        errors = chance.sample(errors, chance.randint(1, 3))

        def outcome_of(item, now, chance=chance, bad=bad, start=start, length=length, errors=errors):
            return chance.choice(errors) if start <= now < start + length else bad.get(item)

        fates, gave_up_at = simulate(gate, range(60), outcome_of, lambda chance=chance: chance.uniform(0.01, 1))
        assert fates == {item: "blamed" if item in bad else "answered" for item in fates}, seed
        if gave_up_at:
            assert length == math.inf and start + 270 < gave_up_at < start + 330, seed

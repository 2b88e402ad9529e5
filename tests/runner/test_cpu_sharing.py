"""The workers that the runner adds on a CPU, unasked."""

from dataclasses import replace

from tests.runner.pool import Pool, named


def up_to_four():
    firsts = []

    def scale(first, resident_bytes, unclaimed):
        firsts.append(first)
        return [replace(first.sharing_with(4), number=number) for number in range(4) if len(firsts) == 1]

    return scale


def threads(pool):
    return [slot.place.placement.threads for slot in pool.supervisor.working]


def test_a_short_job_keeps_one_worker_with_all_the_cores():
    with Pool(named(good=12), scale=up_to_four()).run() as pool:
        assert (len(pool.done), len(pool.workers), threads(pool)) == (12, 1, [8])


def test_others_start_only_once_the_first_has_given_up_its_threads():
    with Pool(named(good=500), scale=up_to_four()) as pool:
        pool.run(until=lambda: pool.workers[0].share)
        for _ in range(9):
            pool.wait(0.3)  # it is in the middle of a long batch
        assert len(pool.workers) == 1
        pool.run(until=lambda: len(pool.workers) > 1)
        assert (threads(pool), pool.workers[0].share.is_shared) == ([2] * 4, True)
        assert (len(pool.run().done), len(pool.workers)) == (500, 4)


def test_the_last_worker_with_work_gets_the_idle_ones_cores():
    with Pool([*named(good=300), "hang-0"], scale=up_to_four()) as pool:
        pool.run(until=lambda: pool.runs["hang-0"])
        for _ in range(9):
            pool.round()
        assert [worker.share.threads for worker in pool.workers if worker.in_call] == [8]


def test_a_worker_that_the_kernel_kills_comes_back_alone_and_no_item_is_blamed():
    with Pool(named(good=500), scale=up_to_four(), retries=0) as pool:
        pool.run(until=lambda: len(pool.workers) == 4 and pool.workers[2].queued)
        pool.workers[2].kill()
        assert (len(pool.run().done), pool.failures, len(pool.living), threads(pool)) == (500, {}, 1, [8])

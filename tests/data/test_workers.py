import os
import select
import signal
import time
from contextlib import closing

import pytest
import torch

from megatron_patch.data.workers import Workers, keep_ahead, result_bytes, run_ahead
from megatron_patch.errors import UserError


class Jobs:
    def run(self, function, *arguments):
        return function(*arguments)

    def fail(self, error):
        raise error

    def fill(self, value, length=100_000):
        self.latest = result_bytes(length // 100, 100).fill_(value)
        return self.latest

    def read_latest(self):
        return int(self.latest[0, 0])

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def announce_and_wait(self, pipe):
        os.write(pipe, b"x")
        time.sleep(60)


def test_jobs_share_a_fixed_number_of_processes():
    with closing(Workers(Jobs(), 2)) as workers:
        pids = {wait() for wait in [workers.submit("run", os.getpid) for _ in range(20)]}
        tensor = workers.submit("run", torch.arange, 500_000)()
    assert len(pids) <= 2 and os.getpid() not in pids
    assert torch.equal(tensor.add_(1), torch.arange(1, 500_001))
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_result_is_not_copied_and_its_memory_is_reused_only_once_dropped():
    with closing(Workers(Jobs(), 1)) as workers:
        first = workers.submit("fill", 1)()
        first[0, 0] = 77
        assert workers.submit("read_latest")() == 77
        address, part = first.data_ptr(), first[5:].numpy()
        del first
        second = workers.submit("fill", 2)()
        assert (part == 1).all()
        del part
        third = workers.submit("fill", 3)()
        assert third.data_ptr() == address
    assert (second == 2).all() and (third == 3).all()  # they outlive the worker


def test_results_beyond_the_shared_memory_still_arrive(monkeypatch):
    monkeypatch.setattr("megatron_patch.data.workers.ARENA_BYTES", 250_000)
    with closing(Workers(Jobs(), 1)) as workers:
        results = [workers.submit("fill", value)() for value in range(5)]
    assert [result.unique().tolist() for result in results] == [[0], [1], [2], [3], [4]]


def test_failures_reach_the_caller():
    with closing(Workers(Jobs(), 1)) as workers:
        with pytest.raises(UserError, match=r"^plain$"):
            workers.submit("fail", UserError("plain"))()
        with pytest.raises(RuntimeError, match=r"(?s)Traceback.*KeyError"):
            workers.submit("fail", KeyError())()
        for _ in range(2):
            with pytest.raises(UserError, match="died"):
                workers.submit("die")()


def test_a_stalled_worker_is_ended_and_no_later_job_waits_for_it():
    with closing(Workers(Jobs(), 1, timeout_seconds=1)) as workers:
        pid = workers.submit("run", os.getpid)()
        os.kill(pid, signal.SIGSTOP)
        began = time.monotonic()
        for wait in [workers.submit("run", os.getpid) for _ in range(20)]:
            with pytest.raises(UserError, match=r"did not answer for 1 seconds.*runtime\.timeout_minutes"):
                wait()
        assert time.monotonic() - began < 10
        assert os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT).si_status == signal.SIGKILL


def test_closing_wakes_whoever_waits_for_a_stalled_worker():
    read, write = os.pipe()
    workers = Workers(Jobs(), 1, timeout_seconds=1e15)
    wait = workers.submit("announce_and_wait", write)
    assert os.read(read, 1) == b"x"
    workers.close()
    with pytest.raises(UserError, match="died"):
        wait(timeout=10)


def test_workers_ignore_the_signals_that_stop_a_run():
    with closing(Workers(Jobs(), 1)) as workers:
        pid = workers.submit("run", os.getpid)()
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            os.kill(pid, number)
            assert workers.submit("run", os.getpid)() == pid


def test_a_busy_worker_ends_with_its_killed_parent():
    read, write = os.pipe()
    if (parent := os.fork()) == 0:
        try:
            workers = Workers(Jobs(), 2)
            workers.submit("announce_and_wait", write)()
        finally:
            os._exit(1)
    os.close(write)
    assert os.read(read, 1) == b"x"
    os.kill(parent, signal.SIGKILL)
    os.waitpid(parent, 0)
    assert select.select([read], [], [], 30)[0] and os.read(read, 1) == b""  # no process holds the pipe any more


@pytest.mark.parametrize("ahead", [run_ahead, keep_ahead])
def test_an_error_ahead_waits_for_its_turn(ahead):
    items = ahead((1 // number for number in (1, 1, 0)), depth=4)
    assert [next(items), next(items)] == [1, 1]
    with pytest.raises(ZeroDivisionError):
        next(items)

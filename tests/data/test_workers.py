import os
import select
import signal
import time
from contextlib import closing

import pytest
import torch

from megatron_patch.data.workers import Workers, run_ahead
from megatron_patch.errors import UserError


class Jobs:
    def run(self, function, *arguments):
        return function(*arguments)

    def fail(self, error):
        raise error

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


def test_failures_reach_the_caller():
    with closing(Workers(Jobs(), 1)) as workers:
        with pytest.raises(UserError, match=r"^plain$"):
            workers.submit("fail", UserError("plain"))()
        with pytest.raises(RuntimeError, match=r"(?s)Traceback.*KeyError"):
            workers.submit("fail", KeyError())()
        for _ in range(2):
            with pytest.raises(UserError, match="died"):
                workers.submit("die")()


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


def test_an_error_ahead_waits_for_its_turn():
    items = run_ahead((1 // number for number in (1, 1, 0)), depth=4)
    assert [next(items), next(items)] == [1, 1]
    with pytest.raises(ZeroDivisionError):
        next(items)

import random

import numba
import numpy as np
import pytest

from metaopt.kernels import sharing

next_job = numba.njit(sharing.next_job.py_func)  # Python cannot call the kernels' own.


@pytest.mark.parametrize(("threads", "jobs"), [(1, 5), (2, 0), (2, 7), (3, 2), (9, 100)])
@pytest.mark.parametrize("seed", range(3))
def test_each_job_is_taken_once_however_fast_the_threads(threads, jobs, seed):
    chooser, taken, done = random.Random(seed), np.zeros((threads, 16), np.intp), []
    speeds = {thread: 100 ** chooser.random() for thread in range(threads)}
    while speeds:
        (thread,) = chooser.choices(list(speeds), speeds.values())
        if (job := next_job(taken, thread, jobs)) < 0:
            del speeds[thread]
        else:
            done.append(job)
    assert sorted(done) == list(range(jobs))


def test_a_thread_does_its_own_run_before_it_helps():
    taken = np.zeros((2, 16), np.intp)
    assert [next_job(taken, 1, 5) for _ in range(6)] == [2, 3, 4, 0, 1, -1]

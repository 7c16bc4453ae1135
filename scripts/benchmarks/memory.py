"""Measures the peak resident memory of meta-training on MNIST, each case in a fresh process."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from timing import meta_update, print_header

from metaopt.optimizees import MLP
from metaopt.optimizers import CoordinatewiseLSTM
from metaopt.tasks import MNIST
from metaopt.training import Method, Truncated

UNROLL = 20
CASES = [(20, 100, 5), (20, 1000, 50), (1260, 100, 2)]  # Hidden units, horizon, and meta-updates to run.


def peak(width: int, horizon: int, updates: int) -> tuple[int, float]:
    task = MNIST(partial(MLP, width=width))
    update = meta_update(task, Method(CoordinatewiseLSTM(replay_share=0.1)), Truncated(), horizon, UNROLL, 1)
    for _ in range(updates):
        update()
    unit = 1 if sys.platform == "darwin" else 1024
    return task.layout.size, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main() -> None:
    print_header("Weights", "Horizon", "Peak memory, PyTorch included (GB)")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for width, horizon, updates in CASES:
            weights, gigabytes = pool.submit(peak, width, horizon, updates).result()
            print(f"| {weights:,} | {horizon:,} | {gigabytes:.2f} |", flush=True)


if __name__ == "__main__":
    main()

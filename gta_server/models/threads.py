"""Keeps torch's threads from getting in each other's way."""

import os
from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from typing import TypeVar

import torch

Result = TypeVar("Result")


def on_passing_thread(work: Callable[[], Result]) -> Result:
    """Each thread that runs torch keeps a team of OpenMP workers. With two teams alive, OpenMP lets
    them sleep between operations, which halves the engine's speed. So this one's ends.
    """
    with ThreadPool(1) as pool:
        return pool.apply(work)


def leave_half_the_cores() -> None:
    """For the network's thread, and an upstream on the same machine. Idle torch threads spin."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))

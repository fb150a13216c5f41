"""Keeps other torch work from slowing the engine's thread."""

from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from typing import TypeVar

Result = TypeVar("Result")


def on_passing_thread(work: Callable[[], Result]) -> Result:
    """Each thread that runs torch keeps a team of OpenMP workers. With two teams alive, OpenMP lets
    them sleep between operations, which halves the engine's speed. So this one's ends.
    """
    with ThreadPool(1) as pool:
        return pool.apply(work)

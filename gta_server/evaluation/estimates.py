"""Figures with their 95% confidence intervals."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

Z = 1.96
RESAMPLES = 1000
MIN_UNITS = 5
"""With fewer, a bootstrap would claim far too much, so no interval is given."""

Pairs = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None

    def map(self, change: Callable[[float], float]) -> "Estimate":
        bounds = self.interval
        return Estimate(change(self.value), bounds and (change(bounds[0]), change(bounds[1])))

    def __format__(self, style: str) -> str:
        if not self.interval:
            return format(self.value, style)
        low, high = (format(bound, style).rstrip("%") for bound in self.interval)
        return f"{self.value:{style}} ({low}, {high})"


def share(shares: Sequence[float]) -> Estimate:
    """The mean of each unit's share, with Wilson's interval, which is not empty at 0%."""
    count, mean = len(shares), sum(shares) / len(shares)
    centre = (mean * count + Z**2 / 2) / (count + Z**2)
    reach = Z * math.sqrt(count * mean * (1 - mean) + Z**2 / 4) / (count + Z**2)
    return Estimate(mean, (max(0, centre - reach), min(1, centre + reach)))


def ratio(pairs: Pairs, baseline: Pairs | None = None) -> Estimate | None:
    """The sum of each unit's first number over that of its second, with a bootstrap interval.

    A `baseline` over the same units is subtracted. The noise that they share then cancels.
    """
    units = numpy.array([pairs, baseline or [(0, 1)] * len(pairs)], dtype=float)  # [2, units, 2]
    if not len(pairs) or not units[..., 1].sum(axis=1).all():
        return None

    def statistic(chosen: Any) -> float:
        tops, bottoms = chosen.sum(axis=1).T
        return float(numpy.subtract(*(tops / bottoms))) if bottoms.all() else math.nan

    if numpy.count_nonzero(units[0, :, 1]) < MIN_UNITS:
        return Estimate(statistic(units), None)
    rng = numpy.random.default_rng(0)
    resampled = [statistic(rng.choice(units, len(pairs), axis=1)) for _ in range(RESAMPLES)]
    low, high = numpy.nanquantile(resampled, [0.025, 0.975])
    return Estimate(statistic(units), (float(low), float(high)))

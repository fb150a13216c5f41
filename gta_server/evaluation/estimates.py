"""Figures with their 95% confidence intervals."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy

Z = 1.96
RESAMPLES = 1000


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def map(self, change: Callable[[float], float]) -> "Estimate":
        return Estimate(change(self.value), change(self.low), change(self.high))

    def __format__(self, style: str) -> str:
        low, high = (format(bound, style).rstrip("%") for bound in (self.low, self.high))
        return f"{self.value:{style}} ({low}-{high})"


def share(shares: Sequence[float]) -> Estimate:
    """The mean of each unit's share, with Wilson's interval, which is not empty at 0%."""
    count, mean = len(shares), sum(shares) / len(shares)
    centre = (mean * count + Z**2 / 2) / (count + Z**2)
    reach = Z * math.sqrt(count * mean * (1 - mean) + Z**2 / 4) / (count + Z**2)
    return Estimate(mean, max(0, min(mean, centre - reach)), min(1, max(mean, centre + reach)))


def ratio(pairs: Sequence[tuple[float, float]]) -> Estimate | None:
    """The sum of each unit's first number over that of its second, with a bootstrap interval."""
    units = numpy.array([pair for pair in pairs if pair[1]], dtype=float)
    if not len(units):
        return None
    rng = numpy.random.default_rng(0)
    resampled = [numpy.divide(*rng.choice(units, len(units)).sum(0)) for _ in range(RESAMPLES)]
    low, high = numpy.quantile(resampled, [0.025, 0.975])
    return Estimate(float(numpy.divide(*units.sum(0))), float(low), float(high))

"""The 95% interval of the difference between two models that were measured on the same rows."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import ndtri, stdtrit

type Interval = tuple[float, float]

_QUANTILE = 0.975


def jackknife(
    first: np.ndarray, second: np.ndarray, of_sums: Callable[[Sequence[float]], float], bound: float
) -> Interval | None:
    """For a score that is a function of sums, from each model's [rows, counts]. None if the rows show no spread.

    This is the delta method with each row's influence found by leaving the row out. For a mean, it is the paired t.
    No difference lies beyond `bound`, either way.
    """
    if (rows := len(first)) < 2:
        return None
    before, after = (np.array([of_sums(rest) for rest in (own.sum(0) - own).tolist()]) for own in (first, second))
    difference = of_sums(second.sum(0).tolist()) - of_sums(first.sum(0).tolist())
    error = math.sqrt((rows - 1) * (after - before).var())
    reach = float(stdtrit(rows - 1, _QUANTILE)) * error
    return (max(difference - reach, -bound), min(difference + reach, bound)) if error > 1e-12 else None


def agresti_min(gained: int, lost: int, rows: int) -> Interval:
    """For scores of 0 or 1, where the t interval is too narrow if few rows changed. Agresti and Min, 2005."""
    total, net = rows + 2, gained - lost
    reach = float(ndtri(_QUANTILE)) * math.sqrt(gained + lost + 1 - net**2 / total)
    return max((net - reach) / total, -1.0), min((net + reach) / total, 1.0)

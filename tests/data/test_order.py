from collections import Counter

import numpy as np
import pytest

from megatron_patch.data.datasets.base import shuffled_index


@pytest.mark.parametrize("size", [1, 2, 3, 63, 64, 65, 1000])
def test_is_a_permutation(size):
    assert sorted(shuffled_index(index, size, "key") for index in range(size)) == list(range(size))


def test_every_order_of_a_small_set_is_about_as_likely():
    orders = Counter(tuple(shuffled_index(index, 3, str(key)) for index in range(3)) for key in range(600))
    assert len(orders) == 6
    assert 70 < min(orders.values()) <= max(orders.values()) < 130


def test_the_start_of_a_huge_pass_draws_from_all_of_it():
    indices = np.array([shuffled_index(index, 10**9, "key") for index in range(2000)])
    assert np.bincount(indices // 10**8).min() > 150
    assert abs(np.corrcoef(indices[:-1], indices[1:])[0, 1]) < 0.08

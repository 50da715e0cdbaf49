import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from distrain.data.packing import balance_across_ranks, group_padded, pack_sequences

seeded = settings(derandomize=True, max_examples=100, deadline=None)
row_lengths = st.lists(st.integers(2, 500), max_size=40)


@seeded
@given(row_lengths, st.integers(1, 9))
def test_each_row_goes_to_one_rank_and_no_rank_leads_by_more_than_a_row(lengths, ranks):
    assignment = balance_across_ranks(np.array(lengths), ranks, 0)
    assert sorted(row for assigned in assignment for row in assigned) == list(range(len(lengths)))
    loads = [sum(lengths[row] for row in assigned) for assigned in assignment]
    assert max(loads) - min(loads) <= max(lengths, default=0)


@seeded
@given(row_lengths, st.integers(1, 1000), st.integers(1, 5))
def test_packed_groups_keep_to_the_limit(lengths, limit, at_least):
    groups = pack_sequences(lengths, limit, at_least)
    assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
    assert all(len(group) == 1 or 0 < sum(lengths[row] for row in group) <= limit for group in groups)
    assert len(groups) >= min(at_least, len(lengths))


@seeded
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 200)), max_size=40), st.integers(1, 1000))
def test_padded_groups_keep_to_the_limit_with_their_padding(shapes, limit):
    groups = group_padded(shapes, limit)
    assert sorted(row for group in groups for row in group) == list(range(len(shapes)))
    for group in groups:
        assert len(group) == 1 or sum(shapes[row][0] for row in group) * max(shapes[row][1] for row in group) <= limit


def test_the_busiest_of_64_ranks_is_within_3_percent_of_the_mean():
    lengths = np.clip(np.random.default_rng(0).lognormal(6.5, 1, 512), 20, 4096).astype(int)
    work = lengths * (1 + lengths / 16_000)
    loads = [work[assigned].sum() for assigned in balance_across_ranks(lengths, 64, 1 / 16_000)]
    assert max(loads) <= 1.03 * np.mean(loads)

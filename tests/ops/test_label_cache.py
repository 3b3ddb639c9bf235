"""`cache_insert_` and `sample_sequences_`, on state that the caller holds."""

from collections import Counter

import pytest
import torch

import tritonops
from tests.support import BACKENDS, DEVICE, R, assert_same, noise, tensor
from tritonops.nn import DataSequence


def empty_state(labels, size, *item, seed=5):
    counters = (tensor([0] * labels), tensor([0] * labels), tensor([seed, 0, 0, 0]))
    return [torch.zeros(labels, size, *item, device=DEVICE), *counters]


def insert_and_sample(state, data, labels, **options):
    entries = tritonops.cache_insert_(*state, data, labels)
    return entries, *tritonops.sample_sequences_(*state, data, labels, entries, **options)


@pytest.mark.parametrize("rows, kinds, size", [(257, 200, 2), (2049, 3, 700), (4500, 70_000, 1)])
def test_large_batches_follow_a_plain_loop(backend, rows, kinds, size):
    state, counts, arrivals = empty_state(kinds, size), Counter(), []
    for _ in range(2):
        labels = torch.randint(kinds, (rows,)).tolist()
        tickets = []
        for label in reversed(labels):
            arrivals += [] if counts[label] else [label]
            tickets.insert(0, counts[label])
            counts[label] += 1
        entries = tritonops.cache_insert_(*state, R(rows), tensor(labels))
        assert entries.tolist() == [
            label * size + ticket % size if ticket >= counts[label] - size else -1
            for label, ticket in zip(labels, tickets)
        ]
        assert state[0].flatten()[entries[entries >= 0]].equal(R(rows)[entries >= 0])
        assert state[1].tolist() == [counts[label] for label in range(kinds)]
        assert state[2][: state[3][2]].tolist() == arrivals


@pytest.mark.parametrize("rows, k", [(256, 8), (100, 40), (257, 0), (2100, 1)])
def test_layer_and_operators_draw_alike_on_every_backend(launches, rows, k):
    """These sizes lie on both sides of each change of plan."""
    batches = [(noise(rows, 4), torch.randint(kinds, (rows,), device=DEVICE)) for kinds in (1, 300)]
    results = []
    for name in BACKENDS:
        layer, state = DataSequence(k, 3, num_labels=300, seed=5), empty_state(300, 3, 4)
        with tritonops.backend(name):
            results.append([[layer(*batch) for batch in batches], layer.cache, layer.state])
            outs = [insert_and_sample(state, *batch, k=k)[1:] for batch in batches]
            results.append([outs, state[0], state[3]])
    assert launches
    for result in results[1:]:
        assert_same(result, results[0])


def test_data_may_lie_in_the_cache(backend):
    state = empty_state(2, 2)
    tritonops.cache_insert_(*state, tensor([1.0, 2, 3, 4]), tensor([0, 0, 1, 1]))
    tritonops.cache_insert_(*state, state[0].flatten(), tensor([1, 1, 0, 0]))
    assert state[0].tolist() == [[3, 4], [1, 2]]
    layer = DataSequence(1, 2, num_labels=2)
    layer(tensor([1.0, 2, 3, 4]), tensor([0, 0, 1, 1]))
    assert layer(layer.cache.flatten(), tensor([1, 1, 0, 0])).data[0].tolist() == [2, 1, 4, 3]
    assert layer.cache.tolist() == [[3, 4], [1, 2]]


def test_tensors_stay_resizable(backend):
    state, batch = empty_state(2, 2), (R(4), tensor([0, 0, 1, 1]))
    outs = [*insert_and_sample(state, *batch), *DataSequence()(*batch)]
    assert all(t.untyped_storage().resizable() for t in (*state, *batch, *outs))


@pytest.mark.parametrize("rows", [6, 300])
def test_damaged_state_is_never_used_as_an_address(backend, rows):
    """The simulator and torch's indexing refuse a stray access, and the margins show a near one."""
    wild = tensor([-(2**63), -(2**40), -7, -1, 0, 1, 4, 5, 9, 2**31, 2**40, 2**63 - 1])
    data, labels, calls = R(rows, 2) + 1, torch.arange(rows, device=DEVICE) % 4, 0
    for trial in range(48):
        clean = empty_state(4, 2, 2)
        clean.append(tritonops.cache_insert_(*clean, data, labels % 2))
        blocks = [torch.stack([t * 0 - 77, t, t * 0 - 77]) for t in clean]
        *state, entries = (block[1] for block in blocks)
        for i, target in enumerate([*state[1:], entries]):
            if trial >> i & 1:
                target.copy_(wild[torch.randint(len(wild), target.shape)])
        try:
            out = tritonops.sample_sequences_(*state, data, labels, entries, k=2)[0]
            assert (out >= 0).all() and (out <= data.max()).all()
            out = insert_and_sample(state, data, labels, k=2)[1]
            assert (out >= 0).all() and (out <= data.max()).all()
            calls += 1
        except ValueError as error:
            assert BACKENDS[backend] and "damaged" in str(error)
        assert all((block[::2] == -77).all() for block in blocks)
    assert calls >= 16

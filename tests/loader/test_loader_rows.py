"""Subsets, other libraries' samplers and shards, and how every choice of rows resumes."""

import io
import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

import tritonops
from tests.support import DEVICE, R, assert_distributed, assert_same, noise, tensor
from tests.support.interrupts import interrupt_each
from tritonops.data import DeviceDataLoader, LabelSampler, UniformSampler, WeightedSampler
from tritonops.data._loader.moving import moved_rows


@pytest.fixture
def on_torch():
    with tritonops.backend("torch"):
        yield


def make(rows=20, size=4, seed=0, **options):
    return DeviceDataLoader(torch.arange(rows, device=DEVICE), size, seed=seed, **options)


def listed(batches):
    return [batch.tolist() for batch in batches]


def flat(batches):
    return torch.cat(list(batches)).tolist()


def test_subsets_give_torchs_batches(backend):
    whole = TensorDataset(R(20, 3), R(20, dtype=torch.int64))
    train, _ = random_split(whole, [0.7, 0.3])
    for data in (train, Subset(train, [5, -1, 5, 0])):
        assert_same(list(DeviceDataLoader(data, 4)), list(DataLoader(data, 4)))
    loader, expected = DeviceDataLoader(train, 4, indices=[3, 1]), Subset(train, [3, 1])
    assert_same(list(loader), list(DataLoader(expected, 4)))
    assert len(loader.dataset) == 2
    assert_same(loader.dataset[-1], expected[1])


def test_indices_as_users_bring_them(on_torch):
    clean = np.array([9, 6, 3])
    kinds = [clean, range(9, 0, -3), (9, 6, -17), clean.astype(">u8"), iter(clean)]
    kinds += [tensor(clean, torch.uint8), list(torch.tensor(clean))]
    assert [flat(make(indices=each)) for each in kinds] == [[9, 6, 3]] * len(kinds)
    loader = make(indices=clean, shuffle=True)
    clean[:] = 0
    assert sorted(flat(loader)) == [3, 6, 9]


def test_row_numbers_that_look_like_a_mask(on_torch):
    assert flat(make(4, indices=np.array([0, 1, 1, 0]) - 4)) == [0, 1, 1, 0]
    assert flat(make(4, indices=[0, 1, 1])) == [0, 1, 1]
    assert flat(make(4, sampler=iter([0, 1, 1, 0]))) == [0, 1, 1, 0]


def test_a_subset_on_the_device_is_not_copied(on_torch):
    data = R(9)
    loader = DeviceDataLoader(data, 2, indices=[4, 2], device=DEVICE)
    data.neg_()
    assert flat(loader) == [-4, -2]


def test_samplers_count_within_the_subset(backend):
    assert flat(make(indices=[7, 8, 9], sampler=WeightedSampler([0, 1, 0]))) == [8] * 3
    assert flat(make(indices=[7, 8, 9], sampler=[2, 0])) == [9, 7]
    (batch,) = make(indices=[7, 8, 9, 3], sampler=LabelSampler(list("abba"), 2))
    assert sorted(map(sorted, batch.view(2, 2).tolist())) == [[3, 7], [8, 9]]


class Counting:
    """A sampler without a length, whose epochs differ in size."""

    def __init__(self):
        self.reads = []

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.reads.append(self.epoch)
        return iter(range(self.epoch, 9))


def test_another_sampler_is_read_once_an_epoch(on_torch):
    sampler, failures = Counting(), [ZeroDivisionError]

    def flaky(batch):
        if failures:
            raise failures.pop()
        return batch

    loader = make(sampler=sampler, transform=flaky)
    assert list(loader.sampler) == list(range(9)) and len(loader) == 3
    batches = iter(loader)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert [flat(batches), flat(loader)] == [list(range(9)), list(range(1, 9))]
    assert loader.end_of_dataloader
    loader.set_epoch(7)
    assert flat(loader) == [7, 8] and sampler.reads == [0, 1, 7]


@pytest.mark.parametrize("drop_last", [False, True])
def test_another_samplers_order_is_this_ranks(on_torch, drop_last):
    sampler = DistributedSampler(range(20), 2, 1)
    loader = make(sampler=sampler, rank=1, world_size=2, drop_last=drop_last)
    for epoch in range(2):
        batches = listed(loader)
        assert sampler.epoch == epoch and len(batches) == len(loader)
        assert batches == list(BatchSampler(sampler, 4, drop_last))


def test_a_sampler_that_is_used_up_says_so(on_torch):
    loader = make(sampler=iter([1, 2]))
    assert flat(loader) == [1, 2]
    with pytest.raises(ValueError, match="used up"):
        flat(loader)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


def test_a_sampler_that_cannot_repeat_resumes_from_the_state(on_torch):
    loader, resumed, other = (
        make(40, sampler=SubsetRandomSampler(range(20)), rank=r, world_size=2) for r in (0, 0, 1)
    )
    batches = iter(loader)
    next(batches)
    state, generator = through_a_file(loader.state_dict()), torch.get_rng_state()
    expected = flat(batches), flat(loader)
    torch.set_rng_state(generator)
    resumed.load_state_dict(state)
    resumed.load_state_dict(resumed.state_dict())
    resumed.set_epoch(0)
    assert (flat(resumed), flat(resumed)) == expected
    other.load_state_dict(state)  # it must not take over the first rank's rows
    assert len(rest := flat(other)) == 16 and rest != expected[0]


SAMPLERS = {
    "in order": {},
    "shuffled": {"shuffle": True},
    "uniform": {"sampler": UniformSampler(29)},
    "weighted": {"sampler": WeightedSampler(np.arange(32) % 4)},
    "labels": {"sampler": LabelSampler(np.arange(32) % 8, 2)},
    "torch's": {"sampler": DistributedSampler(range(32), 2, 1)},
}
SECOND_RANK = {"rank": 1, "world_size": 2}
SUBSET = {"rows": 70, "indices": range(1, 65, 2)}
CHOICES = [
    pytest.param({"rows": 32} | sampler | extra, id=f"{name} {' '.join(extra)}")
    for name, sampler in SAMPLERS.items()
    for extra in ({}, SUBSET | SECOND_RANK, SUBSET | SECOND_RANK | {"shard": True})
    if not (name == "torch's" and "shard" in extra)
]


@pytest.mark.parametrize("options", CHOICES)
def test_every_choice_resumes_at_every_batch(on_torch, options):
    loader = make(**options)
    run = [(batch.tolist(), loader.state_dict()) for _ in range(2) for batch in loader]
    batches, states = zip(*run)
    resumed = make(seed=99, **options)
    for done, state in enumerate(states, 1):
        resumed.load_state_dict(state)
        copy = pickle.loads(pickle.dumps(resumed)) if done == 1 else resumed
        rest = itertools.islice(itertools.chain(copy, copy), len(batches) - done)
        assert listed(rest) == list(batches[done:])


@pytest.mark.parametrize("options", CHOICES)
def test_the_parts_for_trainers_agree_with_the_batches(on_torch, options):
    loader, twin = make(**options), make(**options)
    loader.sampler.set_epoch(3), twin.set_epoch(3)
    expected, rows = listed(twin), list(loader.sampler)
    assert len(rows) == len(loader.sampler)
    assert [loader.dataset[row].item() for row in rows] == list(itertools.chain(*expected))
    assert list(itertools.chain(*loader.batch_sampler)) == rows
    parts = {"batch_sampler": loader.batch_sampler, "collate_fn": loader.collate_fn}
    assert listed(DataLoader(loader.dataset, **parts)) == listed(twin)
    assert loader.state_dict() | {"trainer": None} == twin.state_dict()


@pytest.mark.parametrize("taken", [0, 8])
def test_an_interrupt_at_the_start_of_a_chunk_loses_no_batch(on_torch, taken):
    def first_rows(batch):
        return batch[:3]

    loader = make(size=2**13, sampler=UniformSampler(11 * 2**13), transform=first_rows)
    expected = listed(loader), listed(loader)
    assert interrupt_each(lambda: loader, 3, taken, expected) > 20


@pytest.mark.parametrize(
    "ours, theirs",
    [
        ({}, {"sampler": UniformSampler(20)}),
        ({"sampler": UniformSampler(21)}, {"sampler": UniformSampler(20)}),
        ({"sampler": LabelSampler(range(20), 1)}, {"sampler": LabelSampler(range(20), 2)}),
        ({"shard": True}, {}),
        ({"indices": range(19)}, {}),
    ],
)
def test_a_state_of_another_choice_is_refused(ours, theirs):
    with pytest.raises(ValueError, match="another loader"):
        make(**ours).load_state_dict(make(**theirs).state_dict())


def shards(rows, ranks, **options):
    return [make(rows, rank=r, world_size=ranks, shard=True, **options) for r in range(ranks)]


@pytest.mark.parametrize("shuffle", [False, True])
def test_shards_are_a_fixed_random_split(backend, shuffle):
    loaders = shards(25, 3, shuffle=shuffle)
    first, second = ([listed(loader) for loader in loaders] for _ in range(2))
    assert [len(batches) for batches in first] == [3, 3, 3] and (first != second) == shuffle
    parts, again = ([sorted(itertools.chain(*x)) for x in epoch] for epoch in (first, second))
    assert parts == again and sorted(itertools.chain(*parts)) == list(range(25))
    assert parts[0] not in (list(range(9)), list(range(0, 25, 3)))
    assert parts[0] != sorted(flat(shards(25, 3, shuffle=shuffle, seed=1)[0]))


def test_sharded_weights_keep_their_proportions(on_torch):
    weights = np.arange(24) % 4
    loaders = shards(24, 3, size=500, sampler=WeightedSampler(weights, 6000))
    ranks = [Counter(flat(loader)) for loader in loaders]
    assert sum(map(len, ranks)) == 18
    assert_distributed(sum(ranks, Counter()), {i: w / 36 for i, w in enumerate(weights) if w})
    with pytest.raises(ValueError, match="not come in proportion"):
        shards(4, 2, sampler=WeightedSampler([9, 1, 1, 1]))


@pytest.mark.parametrize("labels", [2, 24])  # each shared out, and each whole on one rank
def test_sharded_labels_keep_their_rows_different(on_torch, labels):
    held = []
    for loader in shards(48, 3, sampler=LabelSampler(np.arange(48) % labels, 2)):
        batches = [batch for _ in range(20) for batch in listed(loader)]
        for a, b, c, d in batches:
            assert a % labels == b % labels != c % labels == d % labels and a != b and c != d
        held += set(itertools.chain(*batches))
    assert sorted(held) == list(range(48))


def test_only_the_rows_in_use_move():
    def bytes_moved(data, **options):
        loader = DeviceDataLoader(data, device="meta", **options)
        return loader._own_rank_data().table.tensors[0].untyped_storage().nbytes()

    data, sharded = torch.zeros(100, 10, dtype=torch.uint8), {"shard": True} | SECOND_RANK
    assert bytes_moved(data, indices=range(30)) == 300
    assert bytes_moved(data, **sharded) == 500
    assert bytes_moved(data, indices=range(30), **sharded) == 150
    assert bytes_moved(data.flatten().unfold(0, 50, 1), **sharded) == 1000  # it stays a view


def test_rows_move_in_chunks():
    data, rows = noise(7, 2**20, dtype=torch.uint64), torch.tensor([6, 0, 3, 3, 1])
    assert_same(moved_rows("data", data, rows, DEVICE).unbind(), [data[row] for row in rows])


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: make(indices=[0, 20]), IndexError, r"indices\[1\] is 20.*20 rows"),
        (lambda: make(indices=[-21]), IndexError, r"indices\[0\] is -21"),
        (lambda: make(indices=np.array([2**64 - 1], "u8")), IndexError, "out of range"),
        (lambda: make(indices=[]), ValueError, "indices is empty"),
        (lambda: make(indices=[0.5]), TypeError, "give integers"),
        (lambda: make(indices=R(20) > 3), TypeError, "is a mask"),
        (lambda: make(indices=np.arange(20) % 2), ValueError, "like a mask"),
        (lambda: make(indices=[1] * 20), ValueError, "like a mask"),
        (lambda: make(sampler=[0, 1] * 10), ValueError, "like a mask"),
        (lambda: flat(make(sampler=range(20), **SECOND_RANK)), ValueError, "or world_size=1"),
        (
            lambda: flat(make(size=9, sampler=UniformSampler(8), drop_last=True)),
            ValueError,
            "empty",
        ),
        (lambda: make(indices=[[1]]), ValueError, r"shape \(1, 1\)"),
        (lambda: make(indices=3), TypeError, "indices is a int"),
        (lambda: DeviceDataLoader(Subset(TensorDataset(R(2)), [2])), IndexError, r"data.indices"),
        (lambda: make(sampler=[3, 20]), IndexError, r"sampler\[1\] is 20"),
        (lambda: make(sampler=UniformSampler), TypeError, "give an iterable"),
        (lambda: flat(make(sampler=RandomSampler(range(21)))), IndexError, "is 20"),
        (lambda: flat(make(sampler=BatchSampler([1], 1, False))), TypeError, "gave a list"),
        (lambda: make(sampler=[1], shard=True), ValueError, "another rank's rows"),
        (lambda: shards(3, 2, sampler=WeightedSampler([0, 1, 0])), ValueError, "fewer positive"),
        (lambda: shards(4, 2, sampler=LabelSampler([0, 0, 1, 1], 2)), ValueError, "ranks need 4"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_pandas_labels_are_not_taken_for_row_numbers(on_torch):
    frame = pytest.importorskip("pandas").DataFrame({"a": [10.0, 20, 30]}, index=[2, 0, 1])
    chosen, plain = frame[frame.a > 25].index, frame.reset_index(drop=True)
    with pytest.raises(ValueError, match=r"labels of data\['x'\] are not its row numbers"):
        DeviceDataLoader({"x": frame}, indices=chosen)
    for data, rows in ((frame, frame.index.get_indexer(chosen)), (plain, plain.index[2:])):
        assert next(iter(DeviceDataLoader(data, indices=rows))).item() == 30


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.uint8, torch.int32])
def test_labels_widen_exactly(backend, dtype):
    labels = torch.tensor([0, 1, -3, 2**24 + 1], device=DEVICE).to(dtype)
    (batch,) = DeviceDataLoader(labels, 4, convert=tritonops.Convert(torch.int64))
    assert batch.dtype == torch.int64 and batch.tolist() == labels.long().tolist()


def test_pandas_fields_with_reordered_labels_are_refused(on_torch):
    frame = pytest.importorskip("pandas").DataFrame({"a": [10.0, 20, 30]}, index=[2, 0, 1])
    reordered = frame.a.sort_index()
    with pytest.raises(ValueError, match=r"data\[1\] has the pandas labels of data\[0\]"):
        DeviceDataLoader((frame, reordered))
    for y in (reordered.loc[frame.index], frame.a.to_numpy(), frame.a.set_axis(list("xyz"))):
        (batch,) = DeviceDataLoader((frame, y), 3)
        assert batch[0][:, 0].tolist() == batch[1].tolist() == [10, 20, 30]

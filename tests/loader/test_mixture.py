"""`MixtureSampler`, and states that load on another number of ranks."""

import pickle
from itertools import islice

import numpy as np
import pytest
import torch

import tritonops
from tests.support import DEVICE, assert_same
from tritonops.data import (
    Concat,
    DeviceDataLoader,
    LabelSampler,
    LengthSampler,
    MixtureSampler,
    UniformSampler,
)

SIZES, WEIGHTS = [7, 1, 40, 5, 13], [0.3, 0.01, 0.5, 0, 0.19]
PARTS = torch.arange(sum(SIZES)).split(SIZES)


def mixed(size=50, samples=200, weights=WEIGHTS, parts=PARTS, **options):
    options = {"seed": 1, "device": DEVICE, "sampler": MixtureSampler(weights, samples)} | options
    return DeviceDataLoader(Concat(parts), size, **options)


def check_mixture(rows, parts=PARTS):
    for part, weight in zip(parts, WEIGHTS):
        own = rows[torch.isin(rows, part)]
        assert abs(len(own) - weight * len(rows)) <= 3
        passes = own[: len(own) // len(part) * len(part)].view(-1, len(part))
        assert (passes.sort().values == part).all()
        assert len(passes) < 2 or len(part) < 7 or not passes[0].equal(passes[1])


@pytest.mark.parametrize("drop_last", [False, True])
def test_shares_are_right_and_passes_go_on_across_epochs(backend, drop_last):
    loader, twin = (mixed(48, drop_last=drop_last) for _ in "ab")
    check_mixture(rows := torch.cat([*loader, *loader, *loader]).cpu())
    with tritonops.backend("reference"):
        assert_same(rows, torch.cat([*twin, *twin, *twin]).cpu())
    assert not rows[:48].equal(next(iter(mixed(48, seed=2))).cpu())


def test_indices_count_within_their_parts(backend):
    kept = torch.randperm(sum(SIZES), generator=torch.Generator().manual_seed(0))
    kept = kept[kept % 3 > 0]
    parts = [part[part % 3 > 0] for part in PARTS]
    loader = mixed(indices=kept)
    check_mixture(torch.cat([*pickle.loads(pickle.dumps(loader))]).cpu(), parts)


@pytest.mark.cuda
@pytest.mark.parametrize("indices", [None, range(65, -1, -1)])
def test_a_stream(backend, indices):
    batches, twin = (mixed(indices=indices).stream() for _ in "ab")
    check_mixture(rows := torch.cat([*islice(batches, 8)]).cpu())
    with tritonops.backend("reference"):
        assert_same(rows, torch.cat([*islice(twin, 8)]).cpu())


def test_no_rank_is_left_with_one_part():
    halves = [torch.zeros(9), torch.ones(9)]
    with tritonops.backend("torch"):
        (rows,) = mixed(2**12, 2**13, [1, 1], halves, rank=0, world_size=2)
    assert 0.47 < rows.mean() < 0.53 and 0.45 < rows.diff().abs().mean() < 0.55


def test_ten_billion_windows_take_no_memory(backend):
    parts = [torch.tensor([i]).expand(size, 4) for i, size in enumerate([9 * 10**9, 10**9])]
    loader = mixed(64, None, [1, 3], parts)
    assert next(iter(loader))[:, 0].sum() == 48 and len(loader) == 10**10 // 64
    rows = torch.tensor([*islice(loader.sampler, 64)])
    assert len(rows.unique()) == 64 and rows[rows < 9 * 10**9].max() > 2**32


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: mixed(weights=[1, 2]), "2 entries, but the Concat has 5 parts"),
        (lambda: mixed(weights=[0] * 5), "all zero"),
        (lambda: mixed(indices=range(8)), "part 2 has a weight, but no rows"),
        (lambda: mixed(shard=True), "leave out shard"),
        (lambda: DeviceDataLoader(torch.ones(3), sampler=MixtureSampler([1])), "is a Concat"),
        (lambda: mixed().load_state_dict(mixed(weights=[1] * 5).state_dict()), "weights"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def ranks(count, rows, total=12, **options):
    data, options = Concat(torch.arange(rows).split(20)), {"seed": 5, "device": DEVICE} | options
    data = data if isinstance(options.get("sampler"), MixtureSampler) else data[:]
    return [
        DeviceDataLoader(data, total // count, rank=rank, world_size=count, **options)
        for rank in range(count)
    ]


def steps(readers, count=None):
    return [sorted(torch.cat(batches).tolist()) for batches in islice(zip(*readers), count)]


WAYS = {
    "shuffled": {"shuffle": True},
    "dropped": {"shuffle": True, "drop_last": True},
    "uniform": {"sampler": UniformSampler(60)},
    "mixed": {"sampler": MixtureSampler([3, 1, 2], 60)},
    "by label": {"sampler": LabelSampler(np.arange(55) % 20, 1)},
}


@pytest.mark.parametrize("count", [1, 3, 4])
@pytest.mark.parametrize("way", WAYS)
@tritonops.backend("torch")
def test_two_ranks_resume_on_others(count, way):
    old, new = ranks(2, 55, **WAYS[way]), ranks(count, 55, **WAYS[way], seed=9)
    steps(running := list(map(iter, old)), 2)
    for loader in new:
        loader.load_state_dict(old[0].state_dict())
    assert steps(new) + steps(new) == steps(running) + steps(old)
    if way == "mixed" and DEVICE.type == "cpu":  # where a Concat has no stream
        return

    old, new = ([loader.stream() for loader in each] for each in (old, new))
    steps(old, 3)
    for stream in new:
        stream.load_state_dict(old[1].state_dict())
    assert steps(new, 6) == steps(old, 6)


@pytest.mark.parametrize("rows", range(24, 29))
@pytest.mark.parametrize("counts", [(2, 1), (2, 4), (4, 2), (2, 12), (12, 3)])
@tritonops.backend("torch")
def test_every_row_comes_once_from_every_step(rows, counts):
    for done in range(len(ranks(counts[0], rows)[0]) + 1):
        old, new = (ranks(count, rows, shuffle=True) for count in counts)
        seen = steps(running := list(map(iter, old)), done)
        try:
            for loader in new:
                loader.load_state_dict(old[0].state_dict())
        except ValueError as error:
            assert "too few to deal" in str(error) and done == 2 and 0 < rows - 24 < max(counts)
            continue
        seen += steps(new) if steps(running) else []
        assert sorted(row for step in seen for row in step) == list(range(rows))


@pytest.mark.parametrize(
    "total, options, message",
    [
        (24, {}, "must stay 12, and is 24"),
        (12, {"shard": True}, "with shard"),
        (12, {"sampler": LengthSampler(range(1, 41))}, "this sampler"),
    ],
)
def test_what_cannot_resume_on_other_ranks(total, options, message):
    with pytest.raises(ValueError, match=message):
        ranks(4, 40, total, **options)[0].load_state_dict(ranks(2, 40, **options)[0].state_dict())


def test_num_samples_is_fixed():
    sampler = MixtureSampler([1, 1], 8)
    with pytest.raises(AttributeError, match="num_samples cannot be set"):
        sampler.num_samples = 40
    assert sampler.num_samples == 8

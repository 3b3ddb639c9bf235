"""The loader's state is that of the batch last yielded, whatever happens to its iterators."""

import copy
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as distributed_checkpoint
from torch.utils.data import RandomSampler, SubsetRandomSampler, TensorDataset, random_split

import tritonops
from tests.support import DEVICE, R
from tests.support.interrupts import interrupt_each, traced
from tritonops.data import Concat, DeviceDataLoader, LengthSampler, Pad, Ragged
from tritonops.data._loader.checksums import sample_checksum


@pytest.fixture
def on_torch():
    with tritonops.backend("torch"):
        yield


def make(seed=0, **options):
    return DeviceDataLoader(R(11), 3, True, seed=seed, **options)


def rows(batches):
    return [batch.tolist() for batch in batches]


def restored(loader):
    other = make(99)
    other.load_state_dict(loader.state_dict())
    return other


@pytest.mark.parametrize("taken", [1, 2, 4])
def test_looks_leave_an_open_epoch_as_it_is(on_torch, taken):
    loader, twin = make(), make()
    running, twins = iter(loader), iter(twin)
    for each in (running, twins):
        rows(itertools.islice(each, taken))
    looks = {tuple(next(iter(loader)).tolist()) for _ in range(3)}
    assert len(looks) == 3 and loader.state_dict() == twin.state_dict() and loader.epoch == 0
    assert [rows(running), rows(loader)] == [rows(twins), rows(twin)]


def resumed_at(batch, **options):
    """A loader of 10 batches in its epoch 1, and all batches that are left up to epoch 2."""
    loader, resumed = (DeviceDataLoader(R(30), 3, **options or {"shuffle": True}) for _ in "ab")
    loader.set_epoch(1)
    rows(itertools.islice(running := iter(loader), batch))
    resumed.load_state_dict(loader.state_dict())
    return resumed, rows(running) + rows(loader)


@pytest.mark.parametrize("batch", [3, 9, 10])
@pytest.mark.parametrize("looks, held", [(1, False), (1, True), (4, False)])
def test_looks_after_resuming_cost_a_loop_over_epochs_nothing(on_torch, batch, looks, held):
    loader, expected = resumed_at(batch)
    first, seen = loader.epoch, []
    for _ in range(looks):
        next(look := iter(loader))
        look = look if held else None
    assert loader.epoch == first or batch == 10
    for epoch in range(first, 3):
        loader.set_epoch(epoch)
        seen += rows(loader)
    assert seen == expected
    loader.set_epoch(1)
    assert len(rows(loader)) == 10


@pytest.mark.parametrize("options", [{}, {"sampler": RandomSampler(range(30))}])
def test_a_look_after_resuming_costs_a_plain_loop_nothing(on_torch, options):
    loader, expected = resumed_at(3, **options)
    assert next(iter(loader)).tolist() == expected[0] and loader.state_dict()["batch"] == 4
    assert rows(loader) == expected[:7]


def test_a_run_that_takes_one_batch_of_each_iterator_moves_on_after_resuming(on_torch):
    loader, _ = resumed_at(1)
    assert len({tuple(next(iter(loader)).tolist()) for _ in range(6)}) == 5


def test_any_use_of_iterators_against_a_model(on_torch):
    """All iterators are kept, so none is a look."""
    plain = make()
    epochs = [rows(plain) for _ in range(60)]
    for seed in range(40):
        choose, loader, live, upcoming = random.Random(seed), make(), [], 0
        for _ in range(25):
            action = choose.random()
            if action < 0.2 or not live:
                live.append([iter(loader), None, 0])
            elif action < 0.3:
                loader.set_epoch(upcoming := choose.randrange(9))
            else:
                entry = choose.choice(live)
                if entry[1] is None:
                    entry[1], upcoming = upcoming, upcoming + 1
                iterator, epoch, done = entry
                if done == 4:
                    assert next(iterator, None) is None
                    continue
                assert next(iterator).tolist() == epochs[epoch][done]
                entry[2] += 1
                resumed, rest = restored(loader), epochs[epoch][done + 1 :]
                assert not rest or rows(resumed) == rest
                assert rows(resumed) == epochs[upcoming]


def split(seed):
    return random_split(
        TensorDataset(torch.arange(20)), [16, 4], torch.Generator().manual_seed(seed)
    )[0]


def lengths(seed):
    return np.roll([1, 2, 3, 4], seed)


OTHER_ROWS = {
    "split": lambda n: DeviceDataLoader(split(n)),
    "split, on the host": lambda n: DeviceDataLoader(split(n), resident=False, device="cpu"),
    "indices": lambda n: DeviceDataLoader(R(20), indices=split(n).indices),
    "list": lambda n: DeviceDataLoader(R(20), sampler=split(n).indices),
    "subset": lambda n: DeviceDataLoader(R(20), sampler=SubsetRandomSampler(split(n).indices)),
    "lengths": lambda n: DeviceDataLoader(Ragged(R(10), lengths(n)), ragged=Pad(length=4)),
    "episodes": lambda n: DeviceDataLoader(Ragged(R(10), lengths(n)).around([0, 1])),
    "by length": lambda n: DeviceDataLoader(R(4), sampler=LengthSampler(lengths(n))),
    "parts": lambda n: DeviceDataLoader(Concat([np.zeros(size) for size in lengths(n)])),
}


@pytest.mark.parametrize("name", OTHER_ROWS)
def test_a_state_of_other_rows_is_refused(name):
    make = OTHER_ROWS[name]
    state = pickle.loads(pickle.dumps(make(0))).state_dict()
    make(0).load_state_dict(state)
    with pytest.raises(ValueError, match="loader with other rows"):
        make(1).load_state_dict(state)


@pytest.mark.parametrize("sampler, left", [(list, [[5, 7]]), (SubsetRandomSampler, None)])
def test_one_state_serves_ranks_whose_samplers_list_other_rows(sampler, left):
    first, second = (
        DeviceDataLoader(R(8), 2, sampler=sampler(range(rank, 8, 2)), rank=rank, world_size=2)
        for rank in range(2)
    )
    next(iter(first))
    second.load_state_dict(first.state_dict())
    batches = [batch.tolist() for batch in second]
    assert len(batches) == 1 and set(batches[0]) <= {1, 3, 5, 7} and left in (None, batches)


@pytest.mark.parametrize(
    "field",
    [
        lambda x: x.bfloat16(),
        lambda x: (x * 1j).conj(),
        lambda x: x.unfold(0, 5, 1),
        lambda x: Concat(list(x.split(7))),
        lambda x: Ragged(x, [0, 11, 9]),
    ],
)
def test_ranks_compare_values_wherever_they_lie(field):
    def checksum(x, **options):
        return sample_checksum(DeviceDataLoader(field(x), indices=[1, -1], **options).dataset)

    x = torch.arange(20.0)
    assert checksum(x, device=DEVICE) == checksum(x, resident=False) != checksum(x + 1)


def test_a_streams_state_of_other_rows_is_refused():
    first, second = (DeviceDataLoader(split(n)).stream() for n in range(2))
    with pytest.raises(ValueError, match=r"other rows.*indices"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize("taken", [0, 1, 3])  # the first batch, a full one and the last
def test_an_interrupted_next_loses_no_batch(backend, taken):
    with tritonops.backend("torch"):
        plain = make(transform=abs)
        expected = rows(plain), rows(plain)
    warm = make(transform=abs)
    rows(warm)
    # Every line of a call that is prepared, and then a sample of the thousands that prepare it.
    assert interrupt_each(lambda: warm, 1, taken, expected) > 5
    interrupt_each(lambda: make(transform=abs), 211, taken, expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda loader: loader.load_state_dict(STATE),
        lambda loader: loader.set_epoch(5),
        lambda loader: loader.sampler.set_epoch(5),
    ],
)
def test_an_interrupted_change_of_position_changes_nothing(on_torch, call):
    for line in itertools.count():
        loader, twin = make(), make()
        next(iter(loader)), next(iter(twin))
        if done := traced(lambda: call(loader), line).results:  # noqa: B023
            call(twin)
        assert loader.state_dict() == twin.state_dict() and rows(loader) == rows(twin)
        if done:
            break
    assert line > 5


# As release 0.1 wrote it.
STATE = {
    "seed": 7,
    "epoch": 2,
    "batch": 1,
    "setup": {
        "data": "torch.float32 of shape (11,)",
        "batch_size": 3,
        "shuffle": True,
        "drop_last": False,
        "world_size": 1,
    },
}


def test_a_state_without_a_version_gets_defaults(on_torch):
    loader, plain = make(), make(7)
    loader.load_state_dict(STATE)
    plain.set_epoch(2)
    assert loader.state_dict() == STATE | {"version": 3, "next_epoch": 3, "trainer": None}
    assert [rows(loader), rows(loader)] == [rows(plain)[1:], rows(plain)]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"version": 4}, "version 4.*upgrade"),
        ({"batch": 5}, "batch is 5"),
        ({"next_epoch": -1}, "next_epoch is -1"),
        ({"seed": None}, "not the state_dict"),
        ({"trainer": (1,)}, "not the state_dict"),
        ({"setup": 1}, "not the state_dict"),
        ({"setup": STATE["setup"] | {"world_size": 2}}, "once the process group has started"),
    ],
)
def test_a_refused_state_changes_nothing(change, message):
    loader = make()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(STATE | change)
    assert loader.state_dict() == make().state_dict()


def test_a_transform_that_fails_loses_no_batch(on_torch):
    answers = iter([False, True, False, False, True, True, False, True])

    def flaky(batch):
        return batch if next(answers) else next(iter(()))

    iterator, seen = iter(make(transform=flaky)), []
    for _ in range(8):
        try:
            seen.append(next(iterator))
        except RuntimeError as error:
            assert "transform raised StopIteration" in str(error)
    assert rows(seen) == rows(make())


def test_copies_go_their_own_way(on_torch):
    loader = DeviceDataLoader({"x": R(11)}, 11, True)
    list(loader)
    copies = [copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))]
    (expected,) = loader
    assert all(next(iter(each))["x"].equal(expected["x"]) for each in copies)


def test_a_sampler_that_names_another_epoch_leaves_the_restored_one(on_torch):
    loader, plain = make(), make(7)
    loader.load_state_dict(STATE)
    loader.sampler.set_epoch(3)
    plain.set_epoch(3)
    assert rows(loader) == rows(plain)


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("taken", [2, 4])
def test_a_new_batch_size_leaves_out_no_row_and_repeats_no_epoch(on_torch, taken, size):
    loader, plain = make(), DeviceDataLoader(R(11), size, True, seed=0)
    first, second = rows(plain), rows(plain)
    rows(itertools.islice(loader, taken))
    changed_after, resumed = restored(loader), DeviceDataLoader(R(11), size, True)
    loader.batch_size = changed_after.batch_size = size
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == rows(changed_after) == (second if taken == 4 else first[6 // size :])


class Growing:
    """A curriculum, whose length depends on its epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2 + 3 * self.epoch

    def __iter__(self):
        return iter(range(len(self)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("taken", [3, 5])
@pytest.mark.parametrize("told", [False, True])
def test_a_sampler_whose_length_changes_resumes(on_torch, taken, told):
    loader = DeviceDataLoader(R(11), sampler=Growing())
    resumed = DeviceDataLoader(R(11), sampler=(sampler := Growing()))
    loader.set_epoch(1)
    rows(itertools.islice(loader, taken))
    resumed.load_state_dict(loader.state_dict())
    if told:  # as in a loop that was written for torch's DataLoader
        sampler.set_epoch(1 if taken == 3 else 2)
    assert rows(resumed) == ([[3], [4]] if taken == 3 else [[i] for i in range(8)])


def test_an_epoch_given_to_the_sampler_alone_becomes_the_loaders(on_torch):
    loader = DeviceDataLoader(R(11), sampler=(sampler := Growing()))
    sampler.set_epoch(2)
    assert [len(rows(loader)), loader.epoch, len(rows(loader))] == [8, 2, 11]
    loader.load_state_dict(loader.state_dict())
    sampler.set_epoch(1)
    with pytest.raises(ValueError, match=r"epoch 1.*restored to epoch 3.*set_epoch on the loader"):
        rows(loader)
    loader.set_epoch(1)
    assert len(rows(loader)) == 5


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": RandomSampler(range(11))}])
def test_torchs_distributed_checkpoint_keeps_the_whole_state(on_torch, options, tmp_path):
    loader, resumed = (DeviceDataLoader(R(11), 3, **options) for _ in range(2))
    loader.sampler.set_epoch(2)
    next(batches := iter(loader))
    distributed_checkpoint.save({"loader": loader}, checkpoint_id=tmp_path)
    distributed_checkpoint.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert rows(resumed) == rows(batches)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoints_of_version_2_and_of_a_stream(on_torch, tmp_path):
    old, loader, resumed = STATE | {"version": 2, "next_epoch": 3, "trainer": None}, make(), make()
    distributed_checkpoint.save({"loader": old}, checkpoint_id=tmp_path / "old")
    distributed_checkpoint.load({"loader": loader}, checkpoint_id=tmp_path / "old")
    assert loader.state_dict() == old | {"version": 3}
    next(loader.stream())
    distributed_checkpoint.save({"loader": loader}, checkpoint_id=tmp_path / "new")
    distributed_checkpoint.load({"loader": resumed}, checkpoint_id=tmp_path / "new")
    assert next(resumed.stream()).equal(next(loader.stream()))


def test_an_endless_sampler_and_a_mask_are_refused(on_torch):
    with pytest.raises(ValueError, match="seems to have no end"):
        rows(DeviceDataLoader(R(3), sampler=itertools.cycle(range(3))))
    with pytest.raises(TypeError, match="not a mask"):
        DeviceDataLoader(R(3), indices=(row > 0 for row in range(3)))

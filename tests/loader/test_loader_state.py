"""The loader's state is that of the batch last yielded, whatever happens to its iterators."""

import copy
import itertools
import pickle
import random

import pytest
import torch.distributed.checkpoint as distributed_checkpoint
from torch.utils.data import RandomSampler

import tritonops
from tests.support import R
from tests.support.interrupts import interrupt_each, traced
from tritonops.data import DeviceDataLoader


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


def test_a_peek_does_not_take_the_state_from_a_running_epoch(on_torch):
    loader = make()
    running = iter(loader)
    next(running)
    next(iter(loader))
    next(running)
    resumed = restored(loader)
    assert loader.epoch == 0
    assert [rows(resumed), rows(resumed)] == [rows(running), rows(loader)]


def test_any_use_of_iterators_against_a_model(on_torch):
    plain = make()
    epochs = [rows(plain) for _ in range(60)]
    for seed in range(40):
        choose, loader, live, upcoming = random.Random(seed), make(), [], 0
        for _ in range(25):
            action = choose.random()
            if action < 0.2 or not live:
                live.append([iter(loader), None, 0])
            elif action < 0.3:
                live.pop(choose.randrange(len(live)))
            elif action < 0.4:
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
    assert loader.state_dict() == STATE | {"version": 2, "next_epoch": 3, "trainer": None}
    assert [rows(loader), rows(loader)] == [rows(plain)[1:], rows(plain)]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"version": 3}, "version 3.*upgrade"),
        ({"batch": 5}, "batch is 5"),
        ({"next_epoch": -1}, "next_epoch is -1"),
        ({"seed": None}, "not the state_dict"),
        ({"trainer": (1, 2)}, "not the state_dict"),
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


def test_an_epoch_given_to_the_sampler_alone_is_pointed_out(on_torch):
    loader = DeviceDataLoader(R(11), sampler=(sampler := Growing()))
    sampler.set_epoch(3)
    with pytest.warns(UserWarning, match="epoch 3.*call set_epoch on the loader"):
        assert len(rows(loader)) == 2


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": RandomSampler(range(11))}])
def test_torchs_distributed_checkpoint_keeps_the_whole_state(on_torch, options, tmp_path):
    loader, resumed = (DeviceDataLoader(R(11), 3, **options) for _ in range(2))
    loader.sampler.set_epoch(2)
    next(batches := iter(loader))
    distributed_checkpoint.save({"loader": loader}, checkpoint_id=tmp_path)
    distributed_checkpoint.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert rows(resumed) == rows(batches)


def test_an_endless_sampler_and_a_mask_are_refused(on_torch):
    with pytest.raises(ValueError, match="seems to have no end"):
        rows(DeviceDataLoader(R(3), sampler=itertools.cycle(range(3))))
    with pytest.raises(TypeError, match="not a mask"):
        DeviceDataLoader(R(3), indices=(row > 0 for row in range(3)))

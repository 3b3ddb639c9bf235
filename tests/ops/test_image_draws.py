"""What an `Augment` draws: its distributions, and resuming."""

import pickle
from collections import Counter
from itertools import product

import pytest
import torch

import tritonops
from tests.support import (
    DEVICE,
    R,
    assert_distributed,
    assert_same,
)
from tests.support.augmenting import draws_of, outcomes
from tritonops import Augment, Convert
from tritonops.data import DeviceDataLoader, UniformSampler, WeightedSampler
from tritonops.nn import InputTensor


@pytest.mark.parametrize(
    "augment", [Augment(shift=1, flip=True, cutout=3), Augment(crop=(3, 2), flip=True)]
)
def test_draws_are_uniform_and_independent(augment):
    image = R(1, 4, 4) + 1
    possible = outcomes(image, augment)
    ranks = [
        DeviceDataLoader(image.expand(8000, 1, 4, 4), 999, augment=augment, seed=3, **place)
        for place in ({"rank": rank, "world_size": 2} for rank in range(2))
    ]
    with tritonops.backend("torch"):  # the kernel's draws are the same
        first, second, other = (draws_of(torch.cat(list(ranks[i])), possible) for i in (0, 0, 1))
    alike = Counter(draws_of(torch.stack(list(possible.values())), possible))
    assert_distributed(Counter(first), {key: n / len(possible) for key, n in alike.items()})
    if augment.crop:
        pairs = dict.fromkeys(product(possible, possible), 1 / len(possible) ** 2)
        for a, b in (first, second), (first, other), (first[::2], first[1::2]):
            assert_distributed(Counter(zip(a, b)), pairs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True, "indices": range(3, 20), "convert": Convert(size=(5, 5))},
        {"sampler": WeightedSampler(R(20)), "shard": True, "rank": 1, "world_size": 2, "seed": 4},
        {"sampler": [4, 4, 1, 7, 4, 0, 2, 9]},
        {"sampler": UniformSampler(2**16 + 3 * 2**13), "batch_size": 2**13},  # two chunks
    ],
)
def test_resuming_is_exact(options):
    def make():
        augment = Augment(crop=(3, 3), shift=1, flip=True, cutout=1)
        return DeviceDataLoader(R(20, 4, 4) + 1, augment=augment, **{"batch_size": 3} | options)

    with tritonops.backend("torch"):
        loader, resumed = make(), make()
        list(loader)
        batches = iter(loader)
        for _ in range(len(loader) - 2):
            next(batches)
        resumed.load_state_dict(loader.state_dict())
        resumed = pickle.loads(pickle.dumps(resumed))
        assert_same([*resumed, *resumed], [*batches, *loader])


def test_each_chunk_of_a_sampler_has_its_own_draws():
    options = {"sampler": UniformSampler(2**17), "augment": Augment(flip=True)}
    with tritonops.backend("torch"):
        flips = torch.cat(list(DeviceDataLoader(R(1, 1, 2), 2**13, **options)))[:, 0, 0].view(2, -1)
    assert 0.49 < (flips[0] == flips[1]).float().mean() < 0.51


@pytest.mark.parametrize("shift", [0, 2])
def test_flips_and_cutouts_come_in_their_shares(backend, shift):
    image = 1 + R(1, 8, 8)
    options = {"flip": 0.25, "flip_vertical": 0.75, "cutout": 2, "cutout_p": 0.4, "shift": shift}
    loader = DeviceDataLoader(
        image.expand(600, -1, -1, -1), 600, augment=Augment(**options), seed=0
    )
    turned = [
        outcomes(x, Augment(flip=True, shift=shift, cutout=side))
        for x in (image, image.flip(1))
        for side in (2, 0)
    ]
    possible = {
        (i // 2, i % 2, *key): x for i, each in enumerate(turned[::-1]) for key, x in each.items()
    }
    upright, cut, _, _, flip, *_ = (
        torch.tensor(draws_of(next(iter(loader)), possible)).float().mean(0)
    )
    assert abs(flip - 0.25) < 0.06 and abs(upright - 0.25) < 0.06 and abs(cut - 0.4) < 0.08


def test_only_a_share_of_samples_is_recoloured(backend):
    images, options = torch.rand(400, 3, 2, 2, device=DEVICE), {"brightness": (2, 3), "hue": 0.2}
    (batch,) = DeviceDataLoader(
        images, 400, convert=Convert(layout="CHW"), augment=Augment(**options, color_p=0.8), seed=0
    )
    assert 55 < ((batch - images).abs().amax((1, 2, 3)) < 1e-6).sum() < 105
    assert Augment(flip=True) != Augment(flip=1.0)


@pytest.mark.parametrize("training", [True, False])
def test_backward_says_that_an_augment_has_no_gradient(backend, training):
    layer = InputTensor(3, augment=Augment(crop=6, flip=True)).train(training)
    batch = layer(R(3, 8, 8).requires_grad_())
    with pytest.raises(RuntimeError, match="an Augment has no gradient"):
        batch.sum().backward()

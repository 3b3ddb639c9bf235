"""The retrieval example, its benchmark's methods, and the cost of picking triplets."""

import re
import sys
from contextlib import nullcontext

import pytest
import torch

import tritonops
from tests.support import DEVICE, assert_same, no_waiting

for needed in ("matplotlib", "pytorch_metric_learning"):
    pytest.importorskip(needed)
from examples import open_set_retrieval as example
from perf import retrieval


def random_characters(device):
    images = torch.randint(256, (300, 1, 32, 32), dtype=torch.uint8, device=device)
    return images, torch.arange(300, device=device) % 60


@pytest.mark.integration
def test_the_example_learns(monkeypatch, capsys, tmp_path):
    picture = tmp_path / "picture.png"
    monkeypatch.setattr(sys, "argv", ["example", "--steps", "60", "--picture", str(picture)])
    with tritonops.backend("auto" if DEVICE.type == "cuda" else "torch"):
        example.main()
    printed = capsys.readouterr().out
    trained, unseen = (int(n.replace(",", "")) for n in re.findall(r"of ([\d,]+) char", printed))
    assert trained > 2000 and trained / unseen == pytest.approx(3, abs=0.01)
    assert float(re.search(r"Recall@1: ([\d.]+)%", printed)[1]) > 58  # untrained, about 48
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_an_image_is_not_its_own_neighbour():
    points = torch.nn.functional.normalize(torch.randn(1100, 8, dtype=torch.float64))
    expected = torch.cdist(points, points).argsort(1)[:, 1:3]
    assert_same(example.neighbours(torch.nn.Identity(), points, 2), expected)


def test_the_example_has_the_same_losses_on_both_backends(launches):
    data, model, results = random_characters(DEVICE), example.Embedding().to(DEVICE), []
    for name in ("torch", "triton"):
        assert not launches
        with tritonops.backend(name):
            results.append([loss for _, loss in zip(range(3), example.losses(model, data, 0))])
    assert launches
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", retrieval.METHODS)
def test_every_method_embeds_as_many_images(name):
    model, sizes = example.Embedding(), []
    model.register_forward_hook(lambda _, args, out: sizes.append(len(out)))
    with tritonops.backend("torch"):
        example.train(model, retrieval.METHODS[name](model, random_characters("cpu"), 0), 3)
    assert sum(sizes) == 3 * 96 and model[0].weight.grad.any()


@pytest.mark.cuda
def test_drawing_and_mining_take_few_launches_and_no_wait(launches):
    data, distances = random_characters(DEVICE), torch.rand(96, 96, device=DEVICE)
    batches, twins = (retrieval.our_batches(data, 4, 0) for _ in range(2))

    def step(batches):
        images, labels, rows = next(batches)
        return images, *tritonops.mine_triplets(distances, labels, ids=rows)

    for i in range(5):  # into the second epoch
        launches.clear()
        with no_waiting() if i else nullcontext():
            picked = step(batches)
        assert 2 <= len(launches) <= 4
        with tritonops.backend("torch"):
            assert_same(picked, step(twins))

"""A new kind of field needs only its own class."""

import pickle

import torch

from tests.support import DEVICE, R, assert_same
from tritonops import Convert
from tritonops._ops.images.job import Job
from tritonops._ops.read.field import Dense, Field
from tritonops.data import DeviceDataLoader


class Halves(Field):
    """Each row as two tensors, cut at a column."""

    outputs = 2

    def _sides(self):
        (x,), (cut,) = self.tensors, self.options
        return x.narrow(1, 0, cut), x.narrow(1, cut, x.shape[1] - cut)

    def results(self, count, recipe, name):
        return [Dense([side]).results(count, recipe, name)[0] for side in self._sides()]

    def jobs(self, call, outs, rows, recipe):
        return [Job(out, side, rows, recipe) for out, side in zip(outs, self._sides())]

    def read(self, rows, recipe):
        return [rows.read(side, recipe) for side in self._sides()]


def make(**options):
    data = {"x": Halves([R(6, 5).cpu().numpy()], (2,)), "y": R(6)}
    convert = {"x": Convert(scale=2)}
    return DeviceDataLoader(data, 3, device=DEVICE, convert=convert, indices=[5, 1, 2], **options)


def check(batch):
    rows = 2 * R(6, 5)[batch["y"].long()]
    assert_same(batch["x"], (rows[..., :2], rows[..., 2:]))


def test_it_shares_the_launch_and_all_that_a_loader_does(backend, launches):
    loader = make(shuffle=True)
    (batch,) = loader
    assert len(launches) == (backend == "triton")
    items = [loader.dataset[0], loader.dataset[2]]
    (unpickled,) = pickle.loads(pickle.dumps(loader))
    for each in (batch, unpickled, next(loader.stream()), loader.collate_fn(items)):
        check(each)


def test_it_compiles_in_a_stream():
    batches = make().stream()
    check(torch.compile(lambda: next(batches), fullgraph=True, backend="aot_eager")())

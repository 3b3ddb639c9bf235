"""A model that calls our operators goes through `torch.fx` and ONNX as one that calls torch's."""

import pytest
import torch

import tritonops
from tests.support import DEVICE, assert_same


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convert = tritonops.Convert(scale=2, mean=(1, 2, 3), flip_rows=True)

    def forward(self, x, index):
        joined = tritonops.cat([x, tritonops.strided_copy(x * 2, dtype=torch.float64)], 1)
        halves = tritonops.split(joined, pieces=2, dim=1)
        rows = tritonops.gather_rows([x], index, convert=[self.convert])[0]
        stacked = tritonops.stack([halves[0], halves[1]], 1)
        ties = tritonops.topk(x.round(), 2, 1).indices
        return rows, tritonops.max_abs(stacked, (1, 2)), tritonops.batch_argmax(x), ties


def inputs(rows):
    return torch.randn(rows, 3, 2, 4, device=DEVICE), torch.arange(rows, device=DEVICE).flip(0)


def test_symbolic_trace(backend):
    args = inputs(5)
    assert_same(torch.fx.symbolic_trace(Model())(*args), Model()(*args))


@pytest.mark.integration
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(tmp_path, dynamo):
    from onnx.reference import ReferenceEvaluator

    path, names, args = str(tmp_path / "model.onnx"), ["x", "index"], inputs(7)
    options = {"dynamic_axes": {name: {0: "rows"} for name in names}}
    if dynamo:
        options = {"dynamic_shapes": [{0: "rows"}] * 2}
    torch.onnx.export(Model().eval(), inputs(5), path, input_names=names, dynamo=dynamo, **options)
    outs = ReferenceEvaluator(path).run(None, {n: x.cpu().numpy() for n, x in zip(names, args)})
    expected = [out.cpu() for out in Model()(*args)]
    torch.testing.assert_close(list(map(torch.from_numpy, outs)), expected)


class MinesAndPads(torch.nn.Module):
    def forward(self, x, labels, offsets):
        padded = tritonops.pad_rows(x, offsets, labels, 3, value=-1.5)
        return *tritonops.mine_triplets(x, labels), *padded


@pytest.mark.integration
def test_onnx_of_mining_and_padding(tmp_path):
    from onnx.reference import ReferenceEvaluator

    path, names = str(tmp_path / "model.onnx"), ["x", "labels", "offsets"]
    args = torch.randn(5, 5), torch.tensor([0, 1, 0, 1, 1]), torch.tensor([0, 1, 5])
    torch.onnx.export(MinesAndPads().eval(), args, path, input_names=names)
    outs = ReferenceEvaluator(path).run(None, {n: x.numpy() for n, x in zip(names, args)})
    torch.testing.assert_close(list(map(torch.from_numpy, outs)), list(MinesAndPads()(*args)))

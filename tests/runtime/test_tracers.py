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
        return rows, tritonops.max_abs(stacked, (1, 2)), tritonops.batch_argmax(x)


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

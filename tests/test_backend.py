from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import tritonops
from tests.support import DEVICE, R, assert_same, run_python


def test_the_block_chooses_and_restores(launches):
    with tritonops.backend("torch"):
        assert tritonops.describe_backend(DEVICE).startswith("plain torch")
        tritonops.argmax(R(3))
        assert not launches
    tritonops.argmax(R(3))
    assert launches and tritonops.describe_backend(DEVICE).startswith("Triton kernels")


def test_backward_uses_the_backend_of_forward(launches):
    with tritonops.backend("torch"):
        out = tritonops.concat([R(3).requires_grad_()] * 2)
    out.sum().backward()
    assert not launches


def test_plain_calls_skip_the_dispatcher_and_observed_ones_do_not(monkeypatch):
    x, seen = R(2, 3), []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    for mode in (Functions(), Operators()):
        with mode:
            tritonops.argmax(x, 1)
    assert seen == ["tritonops.argmax.default"] * 2
    with torch.profiler.profile() as profile:
        tritonops.max_abs(x)
    assert "tritonops::max_abs" in [event.name for event in profile.events()]
    assert "tritonops.argmin" in make_fx(lambda x: tritonops.argmin(x))(x).code

    monkeypatch.setattr(torch.ops.tritonops.argmax.default, "_op", None)
    for context in (torch.enable_grad(), torch.inference_mode(), torch.autocast(DEVICE.type)):
        with context:
            assert tritonops.argmax(x + 1, 1).tolist() == [2, 2]


def test_wrong_types():
    for call, message in [
        (lambda: tritonops.argmax(R(2), 0.0), "dim is 0.0"),
        (lambda: tritonops.strided_copy([1, 2]), "argument 'src'.* 'list"),
        (lambda: tritonops.strided_copy(R(2), dtype="half"), "argument 'dtype'"),
        (lambda: tritonops.concat(R(2, 2)), "tensors is a Tensor"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


def test_unknown_name():
    with pytest.raises(ValueError, match="'cuda'; choose 'auto'"), tritonops.backend("cuda"):
        pass


def test_threads_share_plans():
    def work(seed):
        x = torch.randn(30, 8 + seed % 2, device=DEVICE)
        assert_same(tritonops.concat([x, x], 1), torch.cat([x, x], 1))
        assert_same(tritonops.argmax(x, 0), x.argmax(0))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))


SCRIPT = """
import sys
if sys.argv[1] == "absent":
    sys.modules["triton"] = None
import torch, tritonops
assert not torch.cuda.is_initialized()
try:
    tritonops.argmax(torch.arange(3))
except RuntimeError as error:
    print(error)
with tritonops.backend("auto"):
    print(tritonops.describe_backend("cpu"), tritonops.argmax(torch.arange(3)).item())
"""


@pytest.mark.parametrize(
    "triton, cause", [("present", "TRITON_INTERPRET=1"), ("absent", "not installed")]
)
def test_cpu_tensors_without_the_interpreter(triton, cause):
    printed = run_python("-c", SCRIPT, triton, TRITON_INTERPRET=None, TRITONOPS_BACKEND="triton")
    assert cause in printed and "plain torch on cpu 2" in printed

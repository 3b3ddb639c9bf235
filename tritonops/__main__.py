"""`python -m tritonops`: the versions in use, and the main kernels checked on this hardware."""

import argparse
import platform
import sys
import traceback
from collections.abc import Callable
from importlib.metadata import version
from math import inf
from typing import Any

import torch
from torch import Tensor

import tritonops
from tritonops._runtime.accelerator import why_off
from tritonops._runtime.backend import uses_kernels
from tritonops._runtime.kernels import HAS_TRITON, INTERPRETING


def _copy(x: Tensor) -> tuple[Any, Any]:
    inputs, last = [x[:, :1].half(), x, x[:, 1:]], torch.channels_last
    ours = [tritonops.strided_copy(x.mT), tritonops.strided_copy(x, memory_format=last)]
    return [*ours, tritonops.concat(inputs, 1)], [x.mT, x, torch.cat(inputs, 1)]


def _rows(x: Tensor) -> tuple[Any, Any]:
    index, field = torch.tensor([3, 0, 3], device=x.device), torch.zeros_like(x)
    converts = [None, tritonops.Convert(scale=2, channels=(2, 1, 0))]
    tritonops.scatter_rows_([field], index, [x[:3]])
    ours = [*tritonops.gather_rows([x, x], index, convert=converts), field[index]]
    return ours, [x[index], x[index].flip(1) * 2, x[[2, 1, 2]]]


def _reduce(x: Tensor) -> tuple[Any, Any]:
    ours = [tritonops.argmax(x), tritonops.argmin(x, 0), tritonops.max_abs(x, (0, 2, 3))]
    theirs = [x.argmax(), x.argmin(0), x.abs().amax((0, 2, 3))]
    ours += tritonops.foreach_max_abs([x, x[:, 0]])
    theirs += x.abs().max(), x[:, 0].abs().max()
    if not INTERPRETING:  # large inputs have kernels of their own, too slow to interpret
        large = torch.randn(1000, 1024, device=x.device).half()
        ours += tritonops.argmax(large, 0), tritonops.argmax(large, 1)
        theirs += large.argmax(0), large.argmax(1)
    return ours, theirs


def _mining(x: Tensor) -> tuple[Any, Any]:
    distances, labels = x[0, 0], torch.arange(x.shape[-1], device=x.device) % 3
    own = labels[: len(distances)]
    same = own[:, None] == labels
    theirs = distances.where(same, -inf).argmax(1), distances.where(~same, inf).argmin(1)
    return tritonops.mine_triplets(distances, own, labels)[:2], theirs


def _images(x: Tensor) -> tuple[Any, Any]:
    """Halving whole numbers is exact, so any rounding gives the same bits."""
    images, size = (x * 10).round(), (x.shape[2] // 2, x.shape[3] // 2)
    resized = tritonops.nn.InputTensor(3, tritonops.Convert(size=size))(images)
    return resized, torch.nn.functional.interpolate(images, size, mode="bilinear")


def _loader(x: Tensor) -> tuple[Any, Any]:
    """Samplers and augmenting, against the torch backend."""
    data, augment = tritonops.data, tritonops.Augment(shift=2, flip=True, cutout=4)
    samplers = data.WeightedSampler([1, 0, 2, 3]), data.LabelSampler([0, 1, 0, 1], 2)

    def batches() -> list[Any]:
        return [
            list(data.DeviceDataLoader(x, 4, sampler=sampler, augment=augment, seed=0))
            for sampler in samplers
        ]

    ours = batches()
    with tritonops.backend("torch"):
        return ours, batches()


def _draws(x: Tensor) -> tuple[Any, Any]:
    """Torch has no such draws, so they are compared with the torch backend and known facts."""

    def draws() -> list[Any]:
        labels = torch.arange(len(x), device=x.device) % 2
        buffer = tritonops.data.ReplayBuffer(16, num_envs=len(x), share_next_obs=True, seed=0)
        buffer.add(x, labels, labels, -x, labels, labels)
        batch, triplets = buffer.sample(4), tritonops.nn.DataSequence(1, 2, seed=0)(x, labels)
        return [batch.next_obs, triplets.data[1], batch.key, triplets.data[2]]

    ours = draws()
    with tritonops.backend("torch"):
        keys, negatives = draws()[2:]
    return ours, [-x[keys - 1], x.roll(2, 0), keys, negatives]


_FAMILIES: dict[str, Callable[[Tensor], tuple[Any, Any]]] = {
    "copy": _copy,
    "rows": _rows,
    "reduce": _reduce,
    "mining": _mining,
    "images": _images,
    "loader": _loader,
    "draws": _draws,
}


def _main() -> int:
    parser = argparse.ArgumentParser("python -m tritonops", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(parser.parse_args().device)
    triton = sys.modules["triton"].__version__ if HAS_TRITON else "not installed"
    print(f"tritonops {tritonops.__version__}, Python {platform.python_version()}")
    print(f"torch {torch.__version__}, Triton {triton}, safetensors {version('safetensors')}")
    print(f"Backend: {tritonops.describe_backend(device)}")
    x, failed = torch.randn(4, 3, 40, 48, device=device), False
    if not uses_kernels(x.device):
        print("No kernel runs here. On a CPU, TRITON_INTERPRET=1 checks them in the interpreter.")
    for family, check in _FAMILIES.items():
        try:
            torch.testing.assert_close(*check(x), rtol=0, atol=0)
        except Exception:
            failed = True
            print(f"{family:>6}: FAILED\n{traceback.format_exc()}")
        else:
            print(f"{family:>6}: agrees with torch")
    off = why_off(x.device)  # last, since the first launch checks a part of it
    print(f"Accelerator: off ({off})" if off else "Accelerator: on")
    return int(failed)


if __name__ == "__main__":
    sys.exit(_main())

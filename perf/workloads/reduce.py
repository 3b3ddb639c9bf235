"""The workloads of argmax, argmin and max_abs."""

from collections.abc import Callable
from functools import partial
from math import prod

import torch
from torch import Tensor, bfloat16, float8_e4m3fn, float8_e5m2, float16, float32, int8, uint8

import tritonops
from perf.case import Case, Sizes, Workload, random_data

Build = Callable[[int, torch.device], Case]
Shape = tuple[int, ...]
NAMES = {float32: "f32", bfloat16: "bf16", float16: "f16", int8: "i8", uint8: "u8"}
NAMES |= {float8_e4m3fn: "e4m3", float8_e5m2: "e5m2", torch.bool: "bool"}


def _data(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    if dtype.itemsize > 1 or dtype == uint8:
        return random_data(device, dtype, *shape)
    values = random_data(device, bfloat16, *shape)
    return values > 0.99 if dtype == torch.bool else values.mul_(127).to(dtype)


def _for_torch(x: Tensor) -> Tensor:
    """Torch reduces neither fp8 nor, in argmax, bool."""
    if x.dtype == torch.bool:
        return x.to(uint8) if torch.compiler.is_compiling() else x.view(uint8)  # Inductor cannot
    return x.half() if x.is_floating_point() and x.itemsize == 1 else x


def _max_abs_case(x: Tensor, dims: Shape) -> Case:
    def by_abs() -> Tensor:
        return _for_torch(x).abs().amax(dims).to(x.dtype if x.is_floating_point() else torch.int64)

    if x.itemsize == 1:
        return Case(lambda: tritonops.max_abs(x, dims), by_abs, [x])
    norm = partial(torch.linalg.vector_norm, x, torch.inf, dims)
    # Torch's one-pass form is the main rival, so it is the one that is also timed in graphs.
    others = {"abs().amax()": lambda: by_abs}
    return Case(lambda: tritonops.max_abs(x, dims), lambda: norm(), [x], others)


def reduction(op: str, dtype: torch.dtype, shape: Shape, dims: Shape, part: slice) -> Build:
    """`op` of a `part` of the last dim of an (n, *shape) tensor."""

    def build(n: int, device: torch.device) -> Case:
        x = _data(device, dtype, n, *shape)[..., part]
        if op == "max_abs":
            return _max_abs_case(x, dims)
        ours, theirs = getattr(tritonops, op), getattr(torch, op)
        return Case(lambda: ours(x, *dims), lambda: theirs(_for_torch(x), *dims), [x])

    return build


def one_row(n: int, device: torch.device) -> Case:
    x = random_data(device, float32, 1, n)
    return Case(lambda: tritonops.argmax(x, 1), lambda: x.argmax(1), [x])


def max_abs_gradient(dtype: torch.dtype, dims: Shape, n: int, device: torch.device) -> Case:
    x = random_data(device, dtype, n, 4096)
    peaks = x.abs().amax(dims, keepdim=True)
    grad = torch.ones_like(peaks)

    def by_torch() -> Tensor:  # what autograd runs for `abs().amax()`
        tied = x.abs() == peaks
        return grad / tied.sum(dims, keepdim=True) * tied * x.sign()

    backward = torch.ops.tritonops._max_abs_backward
    return Case(lambda: backward(grad, x, peaks, dims), by_torch, [x, peaks, grad], exact=False)


def model_tensors(
    dtypes: tuple[torch.dtype, ...], n: int, device: torch.device, unaligned: bool = False
) -> Case:
    block = [(n,), (n,), (n, 3 * n), (3 * n,), (n, n), (n,), (n,), (n,)]
    block += [(n, 4 * n), (4 * n,), (4 * n, n), (n,)]
    tensors = []
    for i, shape in enumerate([(65 * n + 1, n), (1024, n), *block * 12, (n,), (n,)]):
        data = random_data(device, dtypes[i // 2 % len(dtypes)], prod(shape) + unaligned)
        tensors.append(data[int(unaligned) :].view(shape))
    return Case(
        lambda: tritonops.foreach_max_abs(tensors),
        lambda: torch.stack(torch._foreach_norm(tensors, torch.inf)),
        tensors,
    )


def workload(
    name: str,
    dtype: torch.dtype,
    shape: Shape,
    dims: Shape,
    sizes: Sizes,
    part: slice = slice(None),
    load_bits: int = 128,
    launches: int = 2,
) -> Workload:
    op = "max_abs" if name.startswith("max-abs") else name.partition("-")[0]
    words = f"(n, {', '.join(map(str, shape))}) {NAMES[dtype]}"
    words += f"[..., {part.start}:{part.stop}]" * (part != slice(None))
    build = reduction(op, dtype, shape, dims, part)
    return Workload(name, words, sizes, build, launches, bits=(load_bits, 0))


LOGITS, ROWS = Sizes(1, 8, 8, 256), Sizes(2, 256, 256, 32768)
SHORT_ROWS, COLUMNS = Sizes(8, 2048, 256, 262144), Sizes(40, 2048, 512, 65536)
WHOLE, MAPS = Sizes(8, 256, 256, 16384), Sizes(1, 2, 2, 128)
WIDTHS = Sizes(8, 128, 64, 768)

# fmt: off
WORKLOADS = [
    Workload("argmax-one-row", "(1, n) f32", Sizes(20000, 131072, 32000, 131072), one_row,
             launches=2, bits=(128, 0), bulk=False),
    workload("argmax-logits", bfloat16, (131072,), (1,), LOGITS, launches=1),
    workload("argmax-logits-e4m3", float8_e4m3fn, (131072,), (1,), LOGITS, launches=1),
    workload("argmax-odd-vocabulary", float32, (50257,), (1,), LOGITS, launches=1),
    workload("argmax-odd-vocabulary-f16", float16, (50257,), (1,), Sizes(1, 8, 8, 1024)),
    workload("argmin-sliced-rows-i8", int8, (4096,), (1,), ROWS, slice(3, 4000)),
    workload("argmax-rows-bool", torch.bool, (2048,), (1,), ROWS),
    workload("argmin-rows-e5m2", float8_e5m2, (4096,), (1,), ROWS),
    workload("argmax-classes-bf16", bfloat16, (1000,), (1,), ROWS),
    workload("argmax-q-values", float32, (18,), (1,), Sizes(8, 2048, 256, 65536), load_bits=64),
    workload("argmax-q-values-bf16", bfloat16, (18,), (1,), SHORT_ROWS, load_bits=32),
    workload("argmin-short-rows-f16", float16, (64,), (1,), SHORT_ROWS),
    workload("argmax-short-rows-u8", uint8, (128,), (1,), SHORT_ROWS),
    workload("argmax-columns", float32, (1024,), (0,), Sizes(40, 1024, 512, 32768)),
    workload("argmin-columns-bf16", bfloat16, (1024,), (0,), COLUMNS),
    workload("argmax-columns-u8", uint8, (1024,), (0,), COLUMNS),
    workload("argmax-columns-e4m3", float8_e4m3fn, (1024,), (0,), COLUMNS),
    workload("argmax-segments-f16", float16, (21, 128, 128), (1,), MAPS),
    workload("argmax-segments-i8", int8, (21, 128, 128), (1,), MAPS),
    workload("max-abs-whole", bfloat16, (4096,), (0, 1), WHOLE),
    workload("max-abs-whole-e4m3", float8_e4m3fn, (4096,), (0, 1), WHOLE),
    workload("max-abs-rows", float32, (1000,), (1,), ROWS),
    workload("max-abs-odd-rows-i8", int8, (4095,), (1,), ROWS),
    workload("max-abs-short-rows-bf16", bfloat16, (32,), (1,), SHORT_ROWS),
    workload("max-abs-columns-i8", int8, (1024,), (0,), COLUMNS),
    workload("max-abs-channels", float32, (64, 56, 56), (0, 2, 3), MAPS),
    workload("max-abs-channels-f16", float16, (64, 56, 56), (0, 2, 3), MAPS),
    *(
        Workload(f"max-abs-gradient-{name}", "(n, 4096) bf16", sizes,
                 partial(max_abs_gradient, bfloat16, dims), launches=3)
        for name, dims, sizes in (("whole", (0, 1), WHOLE), ("rows", (1,), WHOLE),
                                  ("columns", (0,), Sizes(8, 1024, 256, 16384)))
    ),
    Workload("foreach-max-abs", "the 148 bf16 tensors of a GPT-2 of width n",
             WIDTHS, partial(model_tensors, (bfloat16,)), launches=2, bits=(128, 0)),
    Workload("foreach-max-abs-mixed", "the same in f32 and f16, unaligned",
             WIDTHS, partial(model_tensors, (float32, float16), unaligned=True),
             launches=2, bits=(128, 0)),
]
# fmt: on

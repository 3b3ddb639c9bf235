"""What each sample draws for an Augment. The kernel's draws are these, bit for bit."""

from math import pi, sqrt
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritonops._core.augment import Augment
from tritonops._ops.sampling.random import random_bits

# A sample has a word of random bits for each of these. The flip is the lowest bit of the shift's.
CROP, SHIFT, CUTOUT, MORE, WORDS = 0, 1, 2, 3, 4
# The word MORE is the key of these. Each attempt at a window has one, from ATTEMPT on.
FACTORS, TURN, CORNER, ATTEMPT, ATTEMPTS = 0, 1, 2, 3, 10
STREAM_BITS = 48  # stream s starts at counter (s + 1) << 48, clear of the counters that draw rows
STREAMS_OF_A_VIEW = 4
RATIO_BITS, AREA_BITS, FACTOR_BITS = 10, 24, 21
GREY = 0.299, 0.587, 0.114


def stream_of(augment: Augment, stream: int) -> int:
    return stream + STREAMS_OF_A_VIEW * augment.view


def _counter(augment: Augment, positions: Any, stream: int) -> Any:
    return positions * WORDS + ((stream_of(augment, stream) + 1) << STREAM_BITS)


def _below(bits: Any, rows: Any, columns: Any) -> tuple[Any, Any]:
    return ((bits >> 33) & 0x7FFFFFFF) * rows >> 31, ((bits >> 1) & 0x7FFFFFFF) * columns >> 31


class Draw(NamedTuple):
    """Vectors with an entry for each sample, as tensors or arrays."""

    top: Any  # of the window in the image
    left: Any
    flip: Any
    cut_top: Any  # of the cutout in the window
    cut_left: Any


def draw(augment: Augment, image: Any, key: Any, positions: Any, stream: int) -> Draw:
    """The draws of the samples at `positions`, an int64 tensor or array."""
    counter = _counter(augment, positions, stream)
    (height, width), shift, side = augment.crop or image, augment.shift, augment.cutout
    bits = random_bits(key, counter + SHIFT)
    top, left = (offset - shift for offset in _below(bits, 2 * shift + 1, 2 * shift + 1))
    if augment.crop and not augment.scale:
        corners = image[0] - height + 1, image[1] - width + 1
        corner = _below(random_bits(key, counter + CROP), *corners)
        top, left = top + corner[0], left + corner[1]
    cut = None, None
    if side:
        cut = _below(random_bits(key, counter + CUTOUT), height - side + 1, width - side + 1)
    return Draw(top, left, bits & int(augment.flip) == 1, *cut)


def more_bits(augment: Augment, key: Tensor, positions: Tensor, stream: int) -> Tensor:
    """A row for each sample, with its words from FACTORS on."""
    own = random_bits(key, _counter(augment, positions, stream) + MORE)[:, None]
    words = torch.arange(ATTEMPT + ATTEMPTS, device=positions.device)
    return random_bits(own, words.expand(len(positions), -1))


def window_numbers(augment: Augment) -> tuple[float, ...]:
    """The least area and the range above it, as integers, and then the factors of the ratio's root.

    The ratio is log-uniform, as a product with a factor for each random bit. Products, roots and
    quotients are rounded alike everywhere, which exponentials and sums of products are not.
    """
    assert augment.scale
    low, high = (round(share * 2**AREA_BITS) for share in augment.scale)
    first, last = map(sqrt, augment.ratio)
    factors = [(last / first) ** (2**bit / (2**RATIO_BITS - 1)) for bit in range(RATIO_BITS)]
    return low, high - low, *np.array([first, *factors], np.float32).tolist()


def middle_window(augment: Augment, height: int, width: int) -> tuple[int, int]:
    """The size of the window if no attempt fits: the largest whose ratio is allowed."""
    one = 2**20
    least, most = (round(ratio * one) for ratio in augment.ratio)
    if width * one < height * least:
        return max((2 * width * one + least) // (2 * least), 1), width
    if width * one > height * most:
        return height, max((2 * height * most + one) // (2 * one), 1)
    return height, width


def draw_windows(augment: Augment, image: Any, bits: Tensor) -> list[Tensor]:
    """The top, left, height and width of each sample's window, from `more_bits`."""
    (low, span, first, *factors), attempts = window_numbers(augment), bits[:, ATTEMPT:]
    root = torch.full_like(attempts, first, dtype=torch.float32)
    for bit, factor in enumerate(factors):
        root = torch.where(attempts >> bit & 1 == 1, root * factor, root)
    share = low + ((attempts >> 32 & (2**AREA_BITS - 1)) * span >> AREA_BITS)
    area = root.new_full((), image[0]) * image[1]
    twice = (area * share * (4 / 2**AREA_BITS)).sqrt()  # the side of a square, to be rounded
    sizes = [(side.long() + 1) >> 1 for side in (twice / root, twice * root)]
    fits = (sizes[0] > 0) & (sizes[0] <= image[0]) & (sizes[1] > 0) & (sizes[1] <= image[1])
    found, chosen = fits.any(1), fits.byte().argmax(1, keepdim=True)
    height, width = (
        size.gather(1, chosen)[:, 0].where(found, middle)
        for size, middle in zip(sizes, middle_window(augment, *image))
    )
    room = image[0] - height, image[1] - width
    corner = _below(bits[:, CORNER], room[0] + 1, room[1] + 1)
    return [*(drawn.where(found, spare // 2) for drawn, spare in zip(corner, room)), height, width]


def colour_numbers(augment: Augment) -> tuple[float, ...]:
    """The least value and the step of each of three factors and of the angle, and then the number
    below which a sample turns grey."""
    reaches = augment.brightness, augment.contrast, augment.saturation
    ranges = [(max(0.0, 1 - x), 1 + x) for x in reaches]
    ranges.append((-2 * pi * augment.hue, 2 * pi * augment.hue))
    steps = [x for low, high in ranges for x in (low, (high - low) / (2**FACTOR_BITS - 1))]
    return *steps, round(augment.grayscale * 2**FACTOR_BITS)


def draw_colours(augment: Augment, bits: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each sample's 3 x 3 matrix, and the share of the full scale that is then added."""
    numbers, mask = colour_numbers(augment), 2**FACTOR_BITS - 1
    places = (FACTORS, 0), (FACTORS, 1), (FACTORS, 2), (TURN, 0), (TURN, 1)
    *drawn, coin = (bits[:, word, None, None] >> FACTOR_BITS * part & mask for word, part in places)
    brightness, contrast, saturation, angle = (
        numbers[2 * i] + each.to(dtype) * numbers[2 * i + 1] for i, each in enumerate(drawn)
    )
    same = torch.eye(3, dtype=dtype, device=bits.device)
    grey = sum(weight * same[i] for i, weight in enumerate(GREY)) * torch.ones_like(same)
    cross = (same.roll(1, 0) - same.roll(-1, 0)) / sqrt(3)
    turn = angle.cos() * same + (1 - angle.cos()) / 3 + angle.sin() * cross
    matrix = _product(turn, saturation * same + (1 - saturation) * grey)
    matrix = torch.where(coin < numbers[-1], _product(grey, matrix), matrix)
    return matrix * (brightness * contrast), (1 - contrast) / 2


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Of matrices, at full precision under autocast and TF32 too."""
    return (a[..., None] * b[..., None, :, :]).sum(-2)

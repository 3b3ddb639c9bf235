"""The draws of `draws.py` inside the image kernel. Each thread makes those of its own sample."""

import triton
import triton.language as tl

from tritonops._ops.images import draws
from tritonops._ops.indexing import triton_type, typed, unravel
from tritonops._ops.sampling.random_kernel import random_bits, stream_key

CROP, SHIFT, CUTOUT, MORE, WORDS, STREAM_BITS = map(
    tl.constexpr,
    (draws.CROP, draws.SHIFT, draws.CUTOUT, draws.MORE, draws.WORDS, draws.STREAM_BITS),
)
FACTORS, TURN, CORNER, ATTEMPT, ATTEMPTS = map(
    tl.constexpr, (draws.FACTORS, draws.TURN, draws.CORNER, draws.ATTEMPT, draws.ATTEMPTS)
)
RATIO_BITS, AREA_BITS, FACTOR_BITS = map(
    tl.constexpr, (draws.RATIO_BITS, draws.AREA_BITS, draws.FACTOR_BITS)
)
RED, GREEN, BLUE = map(tl.constexpr, draws.GREY)


@triton.jit
def draw(
    image: tl.tuple, generator: tl.tensor, first: tl.tensor, sample: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """As `draws.draw`, and then the key of `draws.more_bits`."""
    top, left, flip, cut_top, cut_left = sample * 0, sample * 0, sample < 0, sample * 0, sample * 0
    more = sample.to(tl.int64)
    if SPEC.augments:
        words = typed(generator, "int64", 8)
        key = stream_key(tl.load(words), tl.load(words + 1))
        position = unravel(sample, image.sharing, 2)[0].to(tl.int64) + first + image.lead
        counter = position * WORDS + ((image.stream + 1).to(tl.int64) << STREAM_BITS)
        more = random_bits(key, counter + MORE)
        if SPEC.flips or SPEC.padding != "":
            bits = random_bits(key, counter + SHIFT)
            top, left = _below(bits, 2 * image.shift + 1, 2 * image.shift + 1)
            top, left, flip = top - image.shift, left - image.shift, (bits & 1) == 1
        if SPEC.crops:
            rows, columns = image.y.size - image.y.window + 1, image.x.size - image.x.window + 1
            down, across = _below(random_bits(key, counter + CROP), rows, columns)
            top, left = top + down, left + across
        if SPEC.cuts:
            rows, columns = image.y.window - image.cutout + 1, image.x.window - image.cutout + 1
            cut_top, cut_left = _below(random_bits(key, counter + CUTOUT), rows, columns)
    elif SPEC.crops:
        top += (image.y.size - image.y.window) // 2
        left += (image.x.size - image.x.window) // 2
    return top, left, flip, cut_top, cut_left, more


@triton.jit
def _below(bits: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    down = ((bits >> 33) & 0x7FFFFFFF) * rows >> 31
    across = ((bits >> 1) & 0x7FFFFFFF) * columns >> 31
    return down.to(rows.dtype), across.to(rows.dtype)


@triton.jit
def _word(more: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    return random_bits(more, tl.full((), NUMBER, tl.int64))


@triton.jit
def draw_window(image: tl.tuple, more: tl.tensor, NUMBERS: tl.constexpr) -> tl.tuple:
    """As `draws.draw_windows`: the start and the extent, of the rows and then of the columns."""
    rows, columns = image.y.source, image.x.source
    zero = (more * 0).to(rows.dtype)
    height, width, wanted = zero + image.middle[0], zero + image.middle[1], zero == 0
    area, attempt = rows.to(tl.float32) * columns.to(tl.float32), tl.full((), ATTEMPT, tl.int64)
    while (attempt < ATTEMPT + ATTEMPTS) & (tl.max(wanted.to(tl.int32)) > 0):
        bits = random_bits(more, attempt)
        root = tl.full(more.shape, NUMBERS[2], tl.float32)
        for bit in tl.static_range(RATIO_BITS):
            root = tl.where(bits.to(tl.int32) & (1 << bit) != 0, root * NUMBERS[3 + bit], root)
        share = NUMBERS[0] + (((bits >> 32) & (2**AREA_BITS - 1)) * NUMBERS[1] >> AREA_BITS)
        twice = tl.sqrt_rn(area * share.to(tl.float32) * (4 / 2**AREA_BITS))
        down = (tl.div_rn(twice, root).to(rows.dtype) + 1) >> 1
        across = ((twice * root).to(rows.dtype) + 1) >> 1
        fits = wanted & (down > 0) & (down <= rows) & (across > 0) & (across <= columns)
        height, width = tl.where(fits, down, height), tl.where(fits, across, width)
        wanted, attempt = wanted & ~fits, attempt + 1
    top, left = _below(_word(more, CORNER), rows - height + 1, columns - width + 1)
    top = tl.where(wanted, (rows - height) // 2, top)
    return (top, height), (tl.where(wanted, (columns - width) // 2, left), width)


@triton.jit
def _factor(bits: tl.tensor, PART: tl.constexpr, AT: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    working: tl.constexpr = triton_type(SPEC.working)
    drawn = ((bits >> FACTOR_BITS * PART).to(tl.int32) & (2**FACTOR_BITS - 1)).to(working)
    return drawn * tl.full((), SPEC.colours[AT + 1], working) + tl.full(
        (), SPEC.colours[AT], working
    )


@triton.jit
def _cos_and_sin(angle: tl.tensor) -> tl.tuple:
    """By their series, which for up to half a circle need no reduction and no local memory."""
    cos, sin, square = angle * 0 + 1, angle * 0 + 1, angle * angle
    for n in tl.static_range(22, 0, -2):
        cos = 1 - cos * square * tl.full((), 1 / (n * (n - 1)), angle.dtype)
        sin = 1 - sin * square * tl.full((), 1 / (n * (n + 1)), angle.dtype)
    return cos, sin * angle


@triton.jit
def _grey(channels: tl.tuple) -> tl.tensor:
    return channels[0] * RED + channels[1] * GREEN + channels[2] * BLUE


@triton.jit
def draw_colours(more: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """As `draws.draw_colours`: for each channel what it gives to the three, and what is added."""
    factors, turn = _word(more, FACTORS), _word(more, TURN)
    contrast, saturation = _factor(factors, 1, 2, SPEC), _factor(factors, 2, 4, SPEC)
    gain = _factor(factors, 0, 0, SPEC) * contrast
    cos, sin = _cos_and_sin(_factor(turn, 0, 6, SPEC))
    greys = (turn >> FACTOR_BITS).to(tl.int32) & (2**FACTOR_BITS - 1) < SPEC.colours[8]
    shared, across = (1 - cos) / 3, sin * 3**-0.5
    ring = (cos + shared, shared + across, shared - across)  # what a channel gives, from itself on
    columns: tl.tuple = ()
    for source in tl.static_range(3):
        grey = (1 - saturation) * (RED if source == 0 else GREEN if source == 1 else BLUE)
        given: tl.tuple = ()
        for target in tl.static_range(3):  # a turn leaves grey as it is
            given += (saturation * ring[(target + 3 - source) % 3] + grey,)
        columns += ([tl.where(greys, _grey(given), each) * gain for each in given],)
    return columns + ((1 - contrast) * (SPEC.full / 2),)


@triton.jit
def coloured(pixel: tl.tuple, colours: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    mixed: tl.tuple = ()
    for target in tl.static_range(3):
        value = colours[3]
        for source in tl.static_range(3):
            value += colours[source][target] * pixel[source]
        value = tl.where(value < 0, 0, value) if SPEC.full == 1 else tl.maximum(value, 0.0)
        top = tl.where(value > 1, 1, value) if SPEC.full == 1 else tl.minimum(value, SPEC.full)
        mixed += (top,)  # a NaN stays one
    return mixed

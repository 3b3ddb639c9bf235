"""The draws of `draws.py` inside the image kernel. Each thread makes those of its own sample."""

from tritonops._ops.images import draws
from tritonops._ops.indexing import triton_type, typed, unravel
from tritonops._ops.sampling.random_kernel import random_bits, stream_key
from tritonops._runtime.kernels import tl, triton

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
COINS, COIN_BITS = tl.constexpr(draws.COINS), tl.constexpr(draws.COIN_BITS)
FLIP, FLIP_VERTICAL, COLOUR, CUT = map(tl.constexpr, range(len(draws.SHARES)))


@triton.jit
def draw(
    image: tl.tuple,
    view: tl.tuple,
    generator: tl.tensor,
    first: tl.tensor,
    sample: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """As `draws.draw`, and then the key of `draws.more_bits`. A cutout that a sample does not get
    lies above its window."""
    top, left, flip, cut_top, cut_left = sample * 0, sample * 0, sample < 0, sample * 0, sample * 0
    more, upside_down = sample.to(tl.int64), flip
    if SPEC.augments:
        rng_state = typed(generator, "int64", 8)
        key = stream_key(tl.load(rng_state), tl.load(rng_state + 1))
        position = unravel(sample, image.sharing, 2)[0].to(tl.int64) + first + image.lead
        counter = position * WORDS + ((image.stream + 1).to(tl.int64) << STREAM_BITS)
        more = random_bits(key, counter + MORE)
        if SPEC.flips or SPEC.padding != "":
            bits = random_bits(key, counter + SHIFT)
            steps = image.shift // SPEC.grid
            top, left = _below(bits, 2 * steps + 1, 2 * steps + 1)
            top, left, flip = (top - steps) * SPEC.grid, (left - steps) * SPEC.grid, (bits & 1) == 1
        if not SPEC.fair:
            flip = _coin(more, FLIP, SPEC)
        upside_down = _coin(more, FLIP_VERTICAL, SPEC)
        if SPEC.crops:
            rows, columns = view.y.size - image.y.window, view.x.size - image.x.window
            bits = random_bits(key, counter + CROP)
            down, across = _corner(bits, tl.abs(rows), tl.abs(columns), SPEC.grid)
            top += tl.where(rows < 0, -down, down)
            left += tl.where(columns < 0, -across, across)
        if SPEC.cuts:
            rows, columns = image.y.window - image.cutout, image.x.window - image.cutout
            bits = random_bits(key, counter + CUTOUT)
            cut_top, cut_left = _corner(bits, rows, columns, SPEC.grid)
            cut_top = tl.where(_coin(more, CUT, SPEC), cut_top, -image.cutout)
    elif SPEC.crops:
        top, left = top + image.middle[0], left + image.middle[1]
    return top, left, flip, cut_top, cut_left, upside_down, more


@triton.jit
def _coin(more: tl.tensor, AT: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    if (2**COIN_BITS - 1) & SPEC.coins[AT] == 0:
        says = tl.full(more.shape, SPEC.coins[AT] > 0, tl.int1)
    else:
        says = (_word(more, COINS) >> COIN_BITS * AT) & (2**COIN_BITS - 1) < SPEC.coins[AT]
    return says


@triton.jit
def _below(bits: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    down = ((bits >> 33) & 0x7FFFFFFF) * rows >> 31
    across = ((bits >> 1) & 0x7FFFFFFF) * columns >> 31
    return down.to(rows.dtype), across.to(rows.dtype)


@triton.jit
def _corner(bits: tl.tensor, rows: tl.tensor, columns: tl.tensor, GRID: tl.constexpr) -> tl.tuple:
    down, across = _below(bits, rows // GRID + 1, columns // GRID + 1)
    return down * GRID, across * GRID


@triton.jit
def _word(more: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    return random_bits(more, tl.full((), NUMBER, tl.int64))


@triton.jit
def draw_window(image: tl.tuple, more: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """As `draws.draw_windows`: the start and the extent, of the rows and then of the columns."""
    NUMBERS: tl.constexpr = SPEC.window
    GRID: tl.constexpr = SPEC.window_grid
    rows, columns = image.y.source // GRID, image.x.source // GRID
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
    left = tl.where(wanted, (columns - width) // 2, left)
    return (top * GRID, height * GRID), (left * GRID, width * GRID)


@triton.jit
def _factor(bits: tl.tensor, PART: tl.constexpr, AT: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    working: tl.constexpr = triton_type(SPEC.working)
    drawn = ((bits >> FACTOR_BITS * PART).to(tl.int32) & (2**FACTOR_BITS - 1)).to(working)
    step = tl.full((), SPEC.colours.numbers[AT + 1], working)
    return drawn * step + tl.full((), SPEC.colours.numbers[AT], working)


@triton.jit
def draw_colours(more: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """As `draws.draw_colours`."""
    factors, turn = _word(more, FACTORS), _word(more, TURN)
    brightness, contrast = _factor(factors, 0, 0, SPEC), _factor(factors, 1, 2, SPEC)
    greys = (turn >> FACTOR_BITS).to(tl.int32) & (2**FACTOR_BITS - 1) < SPEC.colours.numbers[8]
    chosen, saturation = _coin(more, COLOUR, SPEC), _factor(factors, 2, 4, SPEC)
    brightness, contrast = tl.where(chosen, brightness, 1), tl.where(chosen, contrast, 1)
    hue = tl.where(chosen, _factor(turn, 0, 6, SPEC), 0)
    return brightness, contrast, tl.where(chosen, saturation, 1), hue, greys

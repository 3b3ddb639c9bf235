"""The kernels of `draws.py`, `mixture.py` and `stream.py`. Each thread makes one draw."""

from tritonops._ops.indexing import triton_type
from tritonops._ops.sampling import shuffle as _shuffle
from tritonops._ops.sampling.random_kernel import TICK, random_bits, tick
from tritonops._runtime.kernels import tl, triton

ROUNDS = tl.constexpr(_shuffle.ROUNDS)
RUN_BITS = tl.constexpr(_shuffle.RUN_BITS)
WEIGHT_MASK = tl.constexpr(2**_shuffle.WEIGHT_BITS - 1)


@triton.jit
def _below(bits: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return (bits & 0x7FFFFFFFFFFFFFFF) % bound


@triton.jit
def _shuffled(place: tl.tensor, length: tl.tensor, key: tl.tensor) -> tl.tensor:
    """As `shuffle.shuffled`."""
    rotation = _below(random_bits(key, tl.full((), ROUNDS, tl.int64)), length)
    value, size = ((place + rotation) % length).to(tl.uint32), length.to(tl.uint32)
    for number in tl.static_range(ROUNDS):
        word = random_bits(key, tl.full((), number, tl.int64))
        partner = tl.umulhi(word.to(tl.uint32), size) - value
        partner = tl.minimum(partner, partner + size)  # a negative one has wrapped round
        coin = tl.maximum(value, partner) * (word >> 32).to(tl.uint32) + (word >> 16).to(tl.uint32)
        value = tl.where(coin.to(tl.int32) < 0, partner, value)
    return value.to(tl.int64)


@triton.jit
def _in_pass(
    position: tl.tensor, length: tl.tensor, key: tl.tensor, ROW: tl.constexpr
) -> tl.tensor:
    """As `shuffle.in_passes`, for a warp's ascending positions. Rows have the type `ROW`.

    All rows of a pass share its rounds' random words. So each lane hashes one round's, and hands
    them to the others when that round comes. A warp's rows are seldom in more than two passes.
    """
    lane = tl.arange(0, position.shape[0])
    own, row = position // length, tl.zeros(position.shape, triton_type(ROW))
    place, size = position - own * length, length.to(row.dtype)
    first = tl.full((), 0, tl.int32)  # the lane at which the next pass starts
    while first < lane.shape[0]:
        number = _of_lane(own, first)
        pass_key = random_bits(key, number)
        words, factors = random_bits(pass_key, lane), random_bits(pass_key, ROUNDS + lane)
        pivots = tl.umulhi((words & -4).to(tl.uint64), length.to(tl.uint64)).to(row.dtype)
        value = place + _below(_of_lane(factors, ROUNDS), length)
        value = (value - tl.where(value < length, 0, length)).to(row.dtype)
        for turn in tl.static_range(ROUNDS):
            partner = _of_lane(pivots, turn) - value
            partner = tl.minimum(partner, partner + size)  # a negative one has wrapped round
            product = tl.maximum(value, partner).to(tl.int64) * _of_lane(factors, turn)
            coin = (product >> 32).to(tl.int32) + _of_lane(words.to(tl.int32), turn)
            value = tl.where(coin < 0, partner, value)
        row = tl.where(own == number, value, row)
        first += tl.sum((own == number).to(tl.int32), 0)
    return row.to(tl.int64)


@triton.jit
def _of_lane(values: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """One lane's value in every lane, which within a warp is a shuffle."""
    return tl.gather(values, tl.zeros(values.shape, tl.int32) + lane, 0)


@triton.jit
def _row(ends: tl.tensor, length: tl.tensor, bits: tl.tensor, WEIGHTED: tl.constexpr) -> tl.tensor:
    """Evenly, or by a binary search of the weights' running sums."""
    if WEIGHTED:
        row, span = tl.zeros_like(bits), length.to(tl.int64)
        while span > 1:  # the row is among the `span` from `row` on
            half = span >> 1
            row += tl.where(tl.load(ends + row + half - 1) <= (bits & WEIGHT_MASK), half, 0)
            span -= half
    else:
        row = _below(bits, length)
    return row


@triton.jit
def _labelled_row(
    starts: tl.tensor,
    members: tl.tensor,
    labels: tl.tensor,
    per_label: tl.tensor,
    step_key: tl.tensor,
    slot: tl.tensor,
    place: tl.tensor,
) -> tl.tensor:
    """First the slot's label, and then one of that label's rows."""
    label = _shuffled(slot, labels, step_key)
    start = tl.load(starts + label)
    held = tl.load(starts + label + 1) - start
    label_key = random_bits(step_key, label + ROUNDS + 1)
    return tl.load(members + start + _shuffled(slot // labels * per_label + place, held, label_key))


@triton.jit
def _scaled(bits: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.umulhi((bits & -4).to(tl.uint64), bound.to(tl.uint64)).to(tl.int64)


@triton.jit
def _mixed_row(
    parts: tl.tensor,
    members: tl.tensor,
    leaves: tl.tensor,
    key: tl.tensor,
    number: tl.tensor,
    MEMBERS: tl.constexpr,
) -> tl.tensor:
    """As `mixture.draw_mixed`."""
    node, span, low = number * 0 + 1, leaves + 0, (1 << RUN_BITS) - 1
    while span > 1:
        run, share = number >> RUN_BITS, tl.load(parts + node)
        before = _scaled(share, run << RUN_BITS + 1) + 1 >> 1
        due = (_scaled(share, run + 1 << RUN_BITS + 1) + 1 >> 1) - before
        left, place, coins = before, number & low, random_bits(random_bits(key, node), run)
        for level in tl.static_range(RUN_BITS, 0, -1):
            half = due + (coins >> (place + low + 1 >> level) & 1) >> 1
            is_later = (place >> level - 1 & 1) == 1
            left, due = tl.where(is_later, left + half, left), tl.where(is_later, due - half, half)
        goes_left = due > 0
        number = tl.where(node < leaves, tl.where(goes_left, left, number - left), number)
        node = tl.where(node < leaves, 2 * node + tl.where(goes_left, 0, 1), node)
        span -= span >> 1
    start, length = tl.load(parts + node), tl.load(parts + node + leaves)
    own = random_bits(random_bits(key, node), number // length)
    value = number % length + _below(random_bits(own, node * 0 + ROUNDS), length)
    value -= tl.where(value < length, 0, length)
    for turn in range(ROUNDS):
        word = random_bits(own, node * 0 + turn)
        partner = _scaled(word, length) - value
        partner += tl.where(partner < 0, length, 0)
        value = tl.where(random_bits(word, tl.maximum(value, partner)) < 0, partner, value)
    return tl.load(members + start + value) if MEMBERS else start + value


@triton.jit
def draw_mixed_kernel(
    out: tl.tensor,
    parts: tl.tensor,
    members: tl.tensor,
    subset: tl.tensor,
    count: tl.tensor,
    leaves: tl.tensor,
    key: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    MEMBERS: tl.constexpr,
    SUBSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program draws BLOCK rows of a mixture."""
    number = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = _mixed_row(parts, members, leaves, key, first + number * stride, MEMBERS)
    if SUBSET:
        row = tl.load(subset + row)
    tl.store(out + number, row, number < count)


@triton.jit
def draw_rows_kernel(
    out: tl.tensor,
    ends: tl.tensor,
    subset: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    key: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    WEIGHTED: tl.constexpr,
    SUBSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program draws BLOCK rows with replacement."""
    number = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = _row(ends, length, random_bits(key, first + number * stride), WEIGHTED)
    if SUBSET:
        row = tl.load(subset + row)
    tl.store(out + number, row, number < count)


@triton.jit
def draw_by_label_kernel(
    out: tl.tensor,
    starts: tl.tensor,
    members: tl.tensor,
    subset: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    per_label: tl.tensor,
    labels: tl.tensor,
    key: tl.tensor,
    first_step: tl.tensor,
    first_slot: tl.tensor,
    SUBSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program draws BLOCK rows of batches that are made of labels."""
    number = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    group = number // per_label
    step = group // slots
    slot, place = first_slot + group - step * slots, number - group * per_label
    step_key = random_bits(key, first_step + step)
    row = _labelled_row(starts, members, labels, per_label, step_key, slot, place)
    if SUBSET:
        row = tl.load(subset + row)
    tl.store(out + number, row, number < count)


@triton.jit
def draw_next_kernel(
    out: tl.tensor,
    rng_state: tl.tensor,
    steps: tl.tensor,
    bounds: tl.tensor,
    members: tl.tensor,
    subset: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    rank: tl.tensor,
    world_size: tl.tensor,
    per_label: tl.tensor,
    WAY: tl.constexpr,
    ROW: tl.constexpr,
    MEMBERS: tl.constexpr,
    SUBSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program draws BLOCK rows of a stream's next batch. Together they advance its clock.

    `length` counts the labels or the parts if the batch is made of those, and otherwise the rows.
    """
    number = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key, step = tl.load(rng_state + 2), tick(rng_state) // TICK
    position = (step * count + number) * world_size + rank
    if WAY == "in order":
        row = position % length
    elif WAY == "shuffled":
        row = _in_pass(position, length, key, ROW)
    elif WAY == "mixture":
        row = _mixed_row(bounds, members, length, key, position, MEMBERS)
    elif WAY == "by label":
        slot, place = (rank * count + number) // per_label, number % per_label
        row = _labelled_row(bounds, members, length, per_label, random_bits(key, step), slot, place)
    else:
        row = _row(bounds, length, random_bits(key, position), WAY == "weighted")
    if SUBSET:
        row = tl.load(subset + row)
    tl.store(out + number, row, number < count)
    tl.store(steps, step + 1, tl.program_id(0) == 0)

"""Counter-based random bits in plain torch, equal to those of `random_kernel.py`.

A generator is two int64 words on the device: a seed, and a clock that gains `TICK` with each call.
Draw `i` of a call is output `i` of SplitMix64, started from a hash of both words.
"""

from operator import index
from typing import Any

import numpy as np
import torch

# The clock's bits below TICK count a launch's programs as they arrive; see `random_kernel.py`.
TICK = 1 << 26


def signed(value: int) -> int:
    """The int64 with the low 64 bits of `value`."""
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


GOLDEN = signed(0x9E3779B97F4A7C15)
FIRST_MIXER = signed(0xBF58476D1CE4E5B9)
SECOND_MIXER = signed(0x94D049BB133111EB)


def resolve_seed(seed: Any) -> int:
    """`seed` as an int64, or for None a new one from torch's default generator."""
    if seed is None:
        return int(torch.randint(torch.iinfo(torch.int64).max, (), device="cpu"))
    try:
        return signed(index(seed))
    except TypeError:
        raise TypeError(f"seed is {seed!r}; give an integer or None") from None


def take_back(generator: torch.Tensor) -> None:
    """Undo the clock's last tick, for a call that drew and then failed."""
    generator[1:2].sub_(TICK)


def _fold(bits: torch.Tensor, shift: int) -> torch.Tensor:
    return bits ^ ((bits >> shift) & ((1 << (64 - shift)) - 1))  # `>>` copies the sign bit


def _mix(bits: torch.Tensor) -> torch.Tensor:
    """SplitMix64's output function."""
    return _fold(_fold(_fold(bits, 30) * FIRST_MIXER, 27) * SECOND_MIXER, 31)


def _mix_unsigned(bits: Any) -> Any:
    """The same in fewer steps, for a Python int below 2**64 or, in place, a uint64 array."""
    for shift, factor in ((30, FIRST_MIXER % 2**64), (27, SECOND_MIXER % 2**64)):
        bits ^= bits >> shift
        bits *= factor
        if type(bits) is int:
            bits %= 2**64
    bits ^= bits >> 31
    return bits


def stream_key(seed: Any, clock: Any) -> Any:
    """Where the draws of one call start. Takes two int64 tensors or two Python ints."""
    if isinstance(seed, int):
        return signed(_mix_unsigned((_mix_unsigned((seed + GOLDEN) % 2**64) + clock) % 2**64))
    return _mix(_mix(seed + GOLDEN) + clock)


def random_bits(key: Any, counter: Any) -> Any:
    """64 random bits for each int64 of `counter`, a tensor or a NumPy array."""
    bits = counter * GOLDEN
    bits += key
    if isinstance(bits, np.ndarray):
        _mix_unsigned(bits.view(np.uint64))
        return bits
    return _mix(bits)


def permutation(length: int, seed: int, epoch: int, device: torch.device) -> torch.Tensor:
    """A random order of `range(length)` that is the same on every device."""
    on_cpu = device.type == "cpu"  # where NumPy's sort is vectorised, and torch's is not
    positions: Any = np.arange(length) if on_cpu else torch.arange(length, device=device)
    low = (1 << length.bit_length()) - 1
    # With its position in the low bits each key is unique, so every sort gives the same order.
    keys = random_bits(stream_key(seed, epoch), positions)
    keys &= ~low
    keys |= positions
    if not on_cpu:
        return keys.sort().values & low
    keys.sort()
    return torch.from_numpy(keys).bitwise_and_(low)

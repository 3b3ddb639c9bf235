"""How many bytes a kernel keeps in flight on an H100, read from the machine code that ptxas made.

To save registers ptxas moves loads behind the use of earlier ones, which the PTX does not show. A
load names one of six scoreboards, and an instruction that needs its value waits for that one. So
the code says how often a thread waits for memory, if every load takes one trip and nothing else
takes any time.
"""

import re
import subprocess
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton

from tritonops._runtime.launch import H100

# What a multiprocessor of an H100 holds.
THREADS, PROGRAMS, REGISTERS, SHARED_BYTES = 2048, 32, 65536, 233472
_SHARED_RESERVED = 1024  # bytes for each program
# An instruction's address and text, and the second of the two words that encode it.
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?);\s*/\* \w+ \*/\s*/\* (\w+) \*/")
_LOAD = re.compile(r"\b(?:LDG|LDGSTS)\b(\S*)")
_BRANCH = re.compile(r"\bBRA\b.*?(0x[0-9a-f]+)\s*$")


class Instruction(NamedTuple):
    address: int
    loaded_bytes: int  # from global memory, by one thread
    scoreboard: int  # that it sets
    awaited: int  # a bit for each scoreboard
    target: int | None  # of a branch


class Profile(NamedTuple):
    """A kernel's needs, and what a thread does in the part that loads the most."""

    threads: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    loaded_bytes: int
    waits: int

    def resident_threads(self, programs: int) -> float:
        """On each multiprocessor, in a launch of so many programs."""
        # Each quarter of a multiprocessor hands out its registers to whole warps, 8 at a time.
        warps = REGISTERS // 4 // (32 * -(-self.registers // 8) * 8) * 4
        shared = SHARED_BYTES // (self.shared_bytes + _SHARED_RESERVED)
        fitting = min(PROGRAMS, shared, min(THREADS, 32 * warps) // self.threads)
        return self.threads * min(fitting, programs / H100.multiprocessors)

    def bytes_in_flight(self, programs: int) -> float:
        return self.resident_threads(programs) * self.loaded_bytes / max(self.waits, 1)


def dump(compiled: Any, option: str) -> str:
    """What cuobjdump prints of one of Triton's `CompiledKernel`s."""
    cubin = next(path for path in compiled.metadata_group.values() if path.endswith(".cubin"))
    command = [triton.knobs.nvidia.cuobjdump.path, option, cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def usage(compiled: Any) -> tuple[int, int]:
    """The registers of a thread, and the bytes that it spills."""
    found = re.search(r"REG:(\d+) STACK:(\d+)", dump(compiled, "-res-usage"))
    return int(found[1]), int(found[2])


def read(listing: str) -> list[Instruction]:
    code = []
    for address, text, word in _INSTRUCTION.findall(listing):
        load, branch, control = _LOAD.search(text), _BRANCH.search(text), int(word, 16)
        bits = load and re.search(r"\.[US]?(8|16|64|128)\b", load[1])
        size = (int(bits[1]) // 8 if bits else 4) if load else 0
        target = int(branch[1], 16) if branch else None
        code.append(
            Instruction(int(address, 16), size, control >> 46 & 7, control >> 52 & 63, target)
        )
    return code


def _loaded(code: Sequence[Instruction]) -> int:
    return sum(each.loaded_bytes for each in code)


def _waits(code: Sequence[Instruction]) -> int:
    """The trips to memory that lie one after another, until the last load is back."""
    now, back = 0, [0] * 8  # when each scoreboard's loads arrive
    for each in code:
        now = max([now, *(time for board, time in enumerate(back) if each.awaited >> board & 1)])
        if each.loaded_bytes:
            back[each.scoreboard] = now + 1
    return max(back)


def hot_part(code: Sequence[Instruction], in_a_loop: bool = True) -> tuple[int, int]:
    """The bytes that a thread loads and its waits, in one turn of the loop that loads the most.

    If no loop loads, or the work is not `in_a_loop`, one pass through all the code takes its place.
    """
    spans = [(x.target, x.address) for x in code if x.target is not None and x.target < x.address]
    loops = {span: [x for x in code if span[0] <= x.address <= span[1]] for span in spans}
    loading = [span for span in spans if _loaded(loops[span])]
    innermost = [
        loops[span]
        for span in loading
        if not any(span[0] <= other[0] and other[1] < span[1] for other in loading)
    ]
    loop = max(innermost, key=_loaded, default=[])
    if not (loop and in_a_loop):
        return _loaded(code), _waits(code)
    return _loaded(loop), _waits(loop * 3) - _waits(loop * 2)


def profile(compiled: Any) -> Profile:
    """Of a `CompiledKernel` for sm_90."""
    threads, shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
    # In these a program moves about one tile. Their loops take ends of rows, and such.
    in_a_loop = compiled.name not in ("copy_kernel", "pieces_kernel")
    hot = hot_part(read(dump(compiled, "-sass")), in_a_loop)
    return Profile(threads, *usage(compiled), shared, *hot)

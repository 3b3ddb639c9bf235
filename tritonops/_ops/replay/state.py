"""The ledger of a replay buffer: all that it knows of its steps, apart from their fields.

Each environment numbers its steps 0, 1, 2, ... and holds an unbroken run of the latest. Step `n` of
environment `e` has the key `n * envs + e + 1`, and lives in row `n % steps * envs + e`. No step has
the key 0.

For shared observations each environment has a circular run of `steps + 2 * frames` slots for
frames. A step writes only the newest frame of its `next_obs`; at an episode's start and at the
first slot it first writes all of `obs`. So an observation is always `frames` neighbours in memory,
`next_obs` starts one frame after `obs`, and one overlapping view lets the ordinary gather read
either. A step is dropped when its oldest frame is overwritten. A field with fewer frames than
`frames` starts its observations in the same slots, and leaves a few unused at an episode's end.

Priorities are the leaves of a sum tree, one for each row. Saved files hold all this as it is.
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from tritonops._ops.sampling.sum_tree import Levels, level_starts

T = TypeVar("T")

LEAST_PRIORITY = 1e-8
GREATEST_PRIORITY = 3.4028234663852886e38  # float32's, which keeps every sum finite
MOST_WALKED = 2**20  # steps that torch or NumPy looks at together, which bounds their memory

# Rows of `cursors`.
ADDED = 0  # steps ever added
OLDEST = 1  # the number of the oldest step held
FRAME = 2  # slots for frames ever passed
RUNNING = 3  # 1 within an episode
TOTAL = 4  # steps held by this environment and those before it
CURSORS = 5

TERMINATED, TRUNCATED = 1, 2  # bits of `flags`

# The operators' `step` lists the reward, `terminated` and `truncated`, and then perhaps `keep`.
KEEP = 3

# The tensor `state` holds the random generator's two words, and then these bits.
FAULTS = 2
BAD_PRIORITY, EMPTY_SAMPLE, NO_RUN = 1, 2, 4
NOT_A_STACK = 8  # for the first field of `obs`; each further one has the next bit
FRACTION = 2**62

EMPTY = "cannot sample from an empty buffer; add a step first"
PRIORITY_RANGE = f"a priority must be from 0 to {GREATEST_PRIORITY:.2g}"
NO_FRACTIONS = (
    "terminated and truncated are stored as flags, and cannot lie between 0 and 1; compare a "
    "probability with a threshold, or store it in extras"
)


def no_run(length: int | str, across: bool = True, whole: bool = False) -> str:
    causes = [f"no environment holds {length} steps as a window across episodes needs"] * across
    causes += [f"no episode holds {length} steps as a whole window needs"] * whole
    return ", or ".join(causes) + "; add more steps or lower length"


def stack_fault(field: int) -> int:
    """The bit that says that this field of `obs` did not slide. Very late fields share one."""
    return NOT_A_STACK << min(field, 58)


class NotAStackError(ValueError):
    """Its `args` are the number of the field of `obs`, the environment, and of many steps which."""

    def __str__(self) -> str:
        return not_a_stack(f"field {self.args[0]} of obs", *self.args[1:])

    def named(self, names: Sequence[str]) -> ValueError:
        return ValueError(not_a_stack(names[self.args[0]], *self.args[1:]))


def describe_faults(faults: int, names: Sequence[str]) -> str:
    """`names` are those of the fields of `obs`."""
    causes = [(BAD_PRIORITY, PRIORITY_RANGE), (EMPTY_SAMPLE, EMPTY)]
    causes += [(NO_RUN, no_run("as many", whole=True)), (FRACTION, NO_FRACTIONS)]
    causes += [(stack_fault(field), not_a_stack(name)) for field, name in enumerate(names)]
    found = "; and ".join(cause for bit, cause in causes if faults & bit)
    return f"an earlier call {'met a bad value' if faults & FRACTION else 'skipped rows'}: {found}"


def not_a_stack(name: str, *where: int) -> str:
    place = "".join(f" {words} {n}" for words, n in zip(("in environment", "at step"), where))
    return (
        f"{name} is not a stack of frames{place}: its next_obs is not its obs slid by one frame, "
        "with the frames along the first axis and the oldest first. If only some fields are "
        "stacks, give frame_stack a dict of those. If an autoreset caused this, skip the step "
        "after an episode's end with keep=, or give the episode's final_obs as next_obs. If a "
        "terminated step has none, give its obs slid by one frame, with any newest frame"
    )


class Ledger(NamedTuple, Generic[T]):
    """Schemas and state dicts call it `ring`, a name that saved files hold."""

    cursors: T  # (CURSORS, envs) int64
    rewards: T  # (rows,) float32
    flags: T  # (rows,) uint8
    starts: T  # (rows,) int64: the FRAME at which a step's `obs` begins; empty if not shared
    tree: T  # float64: the sum tree, and then the highest leaf so far; empty if uniform


class AddArguments(NamedTuple):
    """The arguments of adding one step or many, as tensors or layouts. See `fields.py`."""

    ring: Sequence[Any]  # the ledger, and then `state`
    stores: Sequence[Any]
    values: Sequence[Any]
    step: Sequence[Any]
    frames: int
    observations: int
    stacks: str

    def ledger_and_state(self) -> tuple[Ledger[Any], Any]:
        """Programs that release 0.1 exported give no state."""
        count = len(Ledger._fields)
        return Ledger(*self.ring[:count]), self.ring[count] if len(self.ring) > count else None


class Sizes(NamedTuple):
    envs: int
    steps: int  # for each environment
    frames: int  # in an observation; 0 if observations are not shared
    slots: int  # for each environment's frames
    most_dropped: int  # steps that one `add` can push out early: one for each slot that it passes
    levels: Levels  # of the tree; only a 0 if there is none


def frame_slots(steps: int, frames: int) -> int:
    """Room for `steps` steps of one episode, with its first `obs` and one more at the wrap."""
    return steps + 2 * frames


def sizes_of(ledger: Ledger[Any], frames: int = 0) -> Sizes:
    envs, rows = int(ledger.cursors.shape[1]), int(ledger.rewards.shape[0])
    steps = rows // envs
    dropped = min(2 * frames + 1, steps) if frames else 0
    levels = level_starts(rows) if ledger.tree.shape[0] else (0,)
    return Sizes(envs, steps, frames, frame_slots(steps, frames), dropped, levels)


def upper_levels(levels: Levels) -> Levels:
    """Without its leaves a tree is still a tree, whose own leaves are sums of families."""
    return tuple(start - levels[1] for start in levels[1:])


class Request(NamedTuple):
    """What to draw."""

    frames: int
    count: int  # type: ignore[assignment]
    reach: int  # the most steps in a transition, or the length of a window
    windows: bool
    gamma: float
    beta_tensor: Any
    beta: float  # unless there is a tensor
    across: bool = False  # windows pass the ends of episodes, and start only where they fit whole
    keys: Any = None  # a vector of steps to start at. Then nothing is random, and no clock moves.
    settings: Any = None  # float64 on the device: `gamma`, and perhaps `reach`, in place of those


class DrawArguments(NamedTuple):
    """The arguments of a draw, as tensors or layouts."""

    ring: Sequence[Any]
    state: Any
    request: Request


class Draws(NamedTuple, Generic[T]):
    """What a draw gives: all (batch,) or (batch, length), but for `rows`."""

    rows: T  # (3, all of them): of `obs`, of `next_obs` and of the other fields; -1 for none
    key: T
    reward: T
    discount: T
    weight: T
    terminated: T
    truncated: T
    valid: Any = None  # a T, which sampling leaves out for transitions


def find(cursors: Any, keys: Any) -> tuple[Any, Any]:
    """The keys less one, with 0 for stale ones, and which are held. For tensors or arrays."""
    number, envs = keys - 1, cursors.shape[1]
    step, env = number // envs, number % envs
    held = (step >= cursors[OLDEST].take(env)) & (step < cursors[ADDED].take(env))
    return number * held, held

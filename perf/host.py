"""The host's cost of a call, beside torch's on tiny CPU tensors: `python -m perf.host`.

Ours is everything down to the driver's launch call, on a driver that does nothing. It is not a GPU
timing: a real driver's own cost comes on top, as it does for torch's kernels.
"""

import argparse
import itertools
import json
import random
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import simulator
import tritonops
from perf.case import markdown
from tritonops._runtime.backend import run_on
from tritonops.data import DeviceDataLoader, ReplayBuffer


class Race(NamedTuple):
    name: str
    ours: str
    theirs: str
    target: float  # the most that our time may be, over torch's
    backend: str = "triton"


CLONE = "x.clone()"
PLAIN = [  # the name, our function, its arguments for `torch.ops`, and torch's call
    ("copy", "strided_copy", "{}", "{}.clone()"),
    ("concat of 2", "concat", "[{}, y]", "torch.cat([{}, y])"),
    ("argmax", "argmax", "{}, [1]", "{}.argmax(1)"),
    ("max_abs", "max_abs", "{}, [1]", "{}.amax(1)"),
    ("gather", "gather_rows", "[{}], index", "{}.index_select(0, index)"),
]
WAYS = [("", "tritonops", "x", 3), (", through torch.ops", "ops", "x", 5)]
WAYS += [(", with grad", "tritonops", "leaf", 5)]
RACES = [
    Race(name + way, f"{owner}.{function}({arguments.format(x)})", theirs.format(x), target)
    for way, owner, x, target in WAYS
    for name, function, arguments, theirs in PLAIN
]
RACES += [
    Race("stack of 256", "tritonops.stack(many)", "torch.stack(many)", 2),
    Race(
        "concat, a new shape each call",
        "tritonops.concat([next(caches), token], 2)",
        "torch.cat([next(short_caches), token], 2)",
        20,
    ),
    *(
        Race(
            f"concat of {count} of {name}, all new" + ", torch backend" * (backend == "torch"),
            f"tritonops.concat(next(fresh[{count}, {most}]))",
            f"torch.cat(next(fresh[{count}, {most}]))",
            1.5 if backend == "torch" else 8 if count == 8 else 3,
            backend,
        )
        for backend, counts in (("triton", (8, 64, 256)), ("torch", (64, 256)))
        for count in counts
        for name, most in (("0 to 50 rows", 50), ("0 to 500 rows", 500))
    ),
    Race("a loader's batch of two fields", "next(batches)", CLONE, 4),
    Race("a stream's batch of two fields", "next(stream)", CLONE, 6),
    Race("an augmented batch, beside our plain one", "next(augmented)", "next(images)", 1.5),
    Race("mine_triplets", "tritonops.mine_triplets(square, action)", CLONE, 5),
    Race("mine_triplets, with grad", "tritonops.mine_triplets(square_leaf, action)", CLONE, 5),
    Race("replay add", "buffer.add(x, action, reward, y, flag, flag)", CLONE, 8),
    Race("DataSequence", "layer(x, action)", CLONE, 10),
    Race("replay sample", "buffer.sample(32)", CLONE, 14),
]
PASS_SECONDS = 5e-4


def fresh_lists(count: int, most: int) -> Iterator[list[torch.Tensor]]:
    """Lists of boxes whose sizes, of which some are 0 or 1, recur only after 3,000 calls."""
    sizes = (0, 1) * (most // 20) + tuple(range(most + 1))
    boxes = [torch.empty(rows, 4) for rows in sizes * 5]
    return itertools.cycle([random.sample(boxes, count) for _ in range(3000)])


def inputs() -> dict[str, Any]:
    """What the races' statements name."""
    x, action, memory = torch.randn(4, 8), torch.arange(4), torch.empty(128 * 20_000)
    caches = [memory[: 128 * n].view(2, 4, n, 16) for n in range(2, 20_000)]
    loader = DeviceDataLoader((torch.empty(2**20, 8), torch.arange(2**20)), 4, shuffle=True)
    images = torch.empty(1, 3, 8, 8, dtype=torch.uint8).expand(2**20, 3, 8, 8), torch.arange(2**20)
    plain, augmented = (
        DeviceDataLoader(images, 4, shuffle=True, augment=(augment,))
        for augment in (None, tritonops.Augment(shift=2, flip=True, cutout=2))
    )
    return {
        "torch": torch,
        "tritonops": tritonops,
        "ops": torch.ops.tritonops,
        "x": x,
        "y": -x,
        "leaf": x.clone().requires_grad_(),
        "square": x @ x.T,
        "square_leaf": (x @ x.T).requires_grad_(),
        "index": torch.tensor([2, 0]),
        "many": [x.clone() for _ in range(256)],
        "caches": itertools.cycle(caches),  # more shapes than the prepared calls can hold
        "short_caches": itertools.cycle(caches[:2]),  # torch would really copy long ones
        "fresh": {key: fresh_lists(*key) for key in itertools.product((8, 64, 256), (50, 500))},
        "token": torch.empty(2, 4, 1, 16),
        "batches": itertools.chain.from_iterable(itertools.repeat(loader)),
        "stream": loader.stream(),
        "images": itertools.chain.from_iterable(itertools.repeat(plain)),
        "augmented": itertools.chain.from_iterable(itertools.repeat(augmented)),
        "action": action,
        "reward": torch.zeros(4),
        "flag": torch.zeros(4, dtype=torch.bool),
        "buffer": ReplayBuffer(1000, num_envs=4),
        "layer": tritonops.nn.DataSequence(1, num_labels=10),
    }


def measure(passes: int) -> list[dict[str, Any]]:
    """The least of many short passes over all races, so that a noisy moment decides none."""
    names, timers = inputs(), []
    for race in RACES:
        for statement in (race.ours, race.theirs):
            timer = timeit.Timer(statement, "import gc; gc.enable()", globals=names)
            timed = partial(run_on, race.backend, timer.timeit)
            timed(8)
            timers.append((timed, max(int(PASS_SECONDS / min(map(timed, (1, 1, 1)))), 20)))
    times = [[timed(n) / n for timed, n in timers] for _ in range(passes)]
    least = list(map(min, zip(*times)))
    return [
        {"call": race.name, "ours": ours, "torch": theirs, "target": race.target}
        for race, ours, theirs in zip(RACES, least[::2], least[1::2])
    ]


def table(rows: list[dict[str, Any]]) -> str:
    return markdown(
        [
            {
                "call": row["call"],
                "ours, µs": f"{row['ours'] * 1e6:.1f}",
                "torch, µs": f"{row['torch'] * 1e6:.1f}",
                "ratio": f"{row['ours'] / row['torch']:.1f}",
                "at most": row["target"],
                "met": "yes" if row["ours"] <= row["target"] * row["torch"] else "no",
            }
            for row in rows
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--passes", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    simulator.install()
    torch.set_num_threads(1)
    with tritonops.backend("triton"), simulator.idle():
        rows = measure(args.passes)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "host.json").write_text(json.dumps(rows, indent=1))
    (args.out / "host.md").write_text(table(rows) + "\n")
    print(table(rows))


if __name__ == "__main__":
    main()

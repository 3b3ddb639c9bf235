"""Times a loader whose data stays in mapped files: `python -m perf.on_host`."""

import argparse
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from perf import bench, timing
from perf.case import markdown
from tritonops import Augment, Convert
from tritonops.data import Concat, DeviceDataLoader
from tritonops.data._loader.sources import read_rows

SHAPE, BATCH_SIZE = (3, 64, 64), 256


class Shards(Dataset[Any]):
    """As one would write it for torch's `DataLoader`."""

    def __init__(self, parts: list[np.ndarray]) -> None:
        from torchvision.transforms import v2

        steps = [v2.RandomCrop(64, 4), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, True)]
        self.parts, self.transform = parts, v2.Compose(steps)

    def __len__(self) -> int:
        return len(self.parts) * len(self.parts[0])

    def __getitem__(self, row: int) -> Any:
        part, row = divmod(row, len(self.parts[0]))
        return self.transform(torch.from_numpy(self.parts[part][row].copy()))


def mapped(paths: list[Path], cold: bool = False) -> list[np.ndarray]:
    """With `cold`, the files first leave the page cache. Nothing else may have them mapped."""
    for path in paths if cold else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return [np.load(path, mmap_mode="r") for path in paths]


def ours(parts: list[Any], device: torch.device) -> DeviceDataLoader:
    recipe = {"convert": Convert(scale=1 / 255), "augment": Augment(shift=4, flip=True)}
    return DeviceDataLoader(
        Concat(parts), BATCH_SIZE, True, device=device, resident=False, **recipe
    )


def seconds(work: Callable[[], Any], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def epoch(loader: Any, device: torch.device) -> float:
    """Seconds for a batch."""
    batches = (batch.to(device, non_blocking=True) for batch in loader)
    return seconds(partial(deque, batches, 0), device) / len(loader)


def waiting_share(parts: list[Any], device: torch.device, step: float, rounds: int) -> float:
    """Of a consumer's time, what it spends in `next` beyond what a resident loader takes."""

    def in_next(loader: DeviceDataLoader) -> float:
        next(batches := iter(loader))
        times = []
        for _ in range(len(loader) - 1):
            time.sleep(step)
            times.append(seconds(batches.__next__, torch.device("cpu")))
        return float(np.mean(times))

    loader = partial(DeviceDataLoader, batch_size=BATCH_SIZE, shuffle=True, device=device)
    timers = {
        "on host": partial(in_next, loader(Concat(parts), resident=False)),
        "resident": partial(in_next, loader(np.concatenate(parts))),
    }
    on_host, resident = timing.medians(timers, rounds).values()
    return max(on_host - resident, 0) / (step + on_host)


def measure(paths: list[Path], setting: bench.Setting) -> dict[str, str]:
    device, figures = setting.device, dict[str, str]()

    def best(loader: Any) -> float:
        return min(epoch(loader, device) for _ in range(1 if setting.rehearsal else 3))

    def show(name: str, time: float, beside: float | None = None) -> None:
        figures[name] = f"{time * 1e6:,.0f} µs" + (f", {time / beside:.2f} times" if beside else "")

    show("our batch", warm := best(ours(mapped(paths), device)))
    show(
        "the same from a cold page cache", cold := epoch(ours(mapped(paths, True), device), device)
    )
    if find_spec("torchvision"):
        options = {"shuffle": True, "pin_memory": setting.on_gpu, "batch_size": BATCH_SIZE}
        counts = sorted({0, 1, 2, len(os.sched_getaffinity(0))})
        times = {
            n: epoch(DataLoader(Shards(mapped(paths)), num_workers=n, **options), device)
            for n in counts
        }
        workers = min(times, key=times.__getitem__)
        show(
            f"DataLoader with torchvision, at its best with {workers} workers", times[workers], warm
        )
        theirs = DataLoader(Shards(mapped(paths, True)), num_workers=workers, **options)
        show("that from a cold page cache", epoch(theirs, device), cold)

    parts = mapped(paths)
    whole = torch.from_numpy(np.concatenate(parts))
    pieces = [piece.clone() for piece in whole.tensor_split(min(1000, len(whole)))]
    show("our batch from one part in memory", one := best(ours([whole], device)))
    show(f"from {len(pieces):,} parts", best(ours(pieces, device)), one)

    out, shards = torch.empty(BATCH_SIZE, *SHAPE, dtype=torch.uint8), Concat(parts)
    indices = torch.randperm(len(whole)).split(BATCH_SIZE)
    gathers = {
        "bare": [partial(torch.index_select, whole, 0, index, out=out) for index in indices],
        "ours": [partial(read_rows, out, shards, index) for index in indices],
    }
    timers = {
        name: partial(seconds, lambda calls=calls: [call() for call in calls], torch.device("cpu"))
        for name, calls in gathers.items()
    }
    bare, gather = (time / len(indices) for time in timing.medians(timers, setting.rounds).values())
    show("a bare index_select", bare)
    show("our gather from the shards", gather, bare)
    share = waiting_share(parts, device, 4 * gather, setting.rounds)
    figures["waiting, of a consumer that takes 4 gathers a step"] = f"{share:.1%}"
    if setting.on_gpu:
        pinned, target = out.pin_memory(), out.to(device)
        upload = timing.eager([partial(target.copy_, pinned, non_blocking=True)], 0.02)()
        show("a pinned upload of a batch", upload)
        figures["our rate, of the slower of upload and gather (aim: 80%)"] = (
            f"{max(upload, gather) / warm:.0%}"
        )
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    bench.add_setting_arguments(parser)
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    setting = bench.setting_of(args)
    args.out.mkdir(parents=True, exist_ok=True)
    shards, rows = (2, BATCH_SIZE) if setting.rehearsal else (16, 4 * BATCH_SIZE)
    with tempfile.TemporaryDirectory(dir=args.out) as folder:
        paths = [Path(folder, f"{i}.npy") for i in range(shards)]
        for path in paths:
            np.save(path, np.random.randint(256, size=(rows, *SHAPE), dtype=np.uint8))
        table = markdown(
            [{"work": name, "figure": x} for name, x in measure(paths, setting).items()]
        )
    note = "A rehearsal: these times mean nothing.\n\n" * setting.rehearsal
    (args.out / "on_host.md").write_text(f"{note}{table}\n")
    print(note + table)


if __name__ == "__main__":
    main()

"""Times each workload beside its rivals, on whatever device is there: `make bench`."""

import argparse
import platform
import re
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from tqdm import tqdm

import simulator
import tritonops
from perf import files, report, timing
from perf.case import Case, Workload, random_data
from perf.workloads import WORKLOADS

PAST_L2_BYTES = 2**27  # over twice an H100's L2 cache
MOST_COPIES = 8  # of a case; one that is still smaller is bound by its launches anyway
MOST_COPIED_BYTES = 2**31  # a case that holds more than this is not built again


class Setting(NamedTuple):
    device: torch.device
    rehearsal: bool  # the GPU is the simulator, so sizes are tiny and times mean nothing
    round_seconds: float
    rounds: int
    deadline: float  # by `time.monotonic`; nothing is started later

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def size(self, wanted: str) -> str:
        return "tiny" if self.rehearsal else wanted


def add_setting_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("filter", nargs="?", default="", help="a pattern for workload names")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1, help="for torch on a CPU")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start nothing later")


def setting_of(args: argparse.Namespace) -> Setting:
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    device, rehearsal = torch.device(args.device), bool(simulator.wanted_gpus())
    rounds = (0, 1) if rehearsal else (0.003, 9) if device.type == "cuda" else (0.02, 11)
    return Setting(device, rehearsal, *rounds, time.monotonic() + 60 * args.minutes)


def available(workloads: Sequence[Workload], setting: Setting) -> list[Workload]:
    has_cupy = setting.on_gpu and not setting.rehearsal and find_spec("cupy")
    return [workload for workload in workloads if has_cupy or "cupy" not in workload.name]


def checked_cases(workload: Workload, n: int, setting: Setting) -> tuple[list[Case], int]:
    """Enough copies to rotate past the L2 cache, and the bytes that a call moves."""
    cases = [workload.build(n, setting.device)]
    moved = cases[0].moved_bytes(cases[0].check())
    rotates = setting.on_gpu and not setting.rehearsal and moved * MOST_COPIES >= PAST_L2_BYTES
    if rotates and torch.cuda.memory_allocated() < MOST_COPIED_BYTES:
        cases += [workload.build(n, setting.device) for _ in range(PAST_L2_BYTES // moved)]
    return cases, moved


def copy_bandwidth(setting: Setting) -> float:
    """Bytes read and written in a second by torch's dense copy."""
    size = 2**20 if setting.rehearsal else 2**29
    source, target = (random_data(setting.device, torch.uint8, size) for _ in range(2))
    timer = timing.eager([lambda: target.copy_(source)], 10 * setting.round_seconds)
    return 2 * size / timing.medians({"copy": timer}, setting.rounds)["copy"]


def _with_flag_gems(make_timer: Callable[[], timing.Timer]) -> timing.Timer:
    import flag_gems

    with flag_gems.use_gems():
        timer = make_timer()

    def timed() -> float:
        with flag_gems.use_gems():
            return timer()

    return timed


def rivals_of(cases: list[Case], compiled: bool) -> dict[str, list[timing.Call]]:
    """Our calls and torch's, and with `compiled` those of `torch.compile`. Each has run once."""
    rivals = {"tritonops": [case.ours for case in cases], "torch": [case.torch for case in cases]}
    if compiled and cases[0].compiles:
        torch.compiler.reset()
        rivals["torch.compile"] = [torch.compile(case.torch, dynamic=False) for case in cases]
    for call in chain(*rivals.values()):
        call()
    return rivals


def measure(
    workload: Workload, size: str, setting: Setting, compiled: bool, peers: bool = True
) -> dict[str, Any]:
    """Seconds for a call by each rival. `peers` are those of other libraries than torch."""
    n = getattr(workload.sizes, size)
    cases, moved = checked_cases(workload, n, setting)
    rivals, skipped = rivals_of(cases, compiled), []
    captured = list(rivals) if cases[0].compiles else ["tritonops"]
    for name in cases[0].others if peers else ():
        try:
            rivals[name] = [case.others[name]() for case in cases]
        except ImportError:
            skipped.append(name)
        for call in rivals.get(name, ()):
            call()

    seconds, clock = setting.round_seconds, timing.eager if setting.on_gpu else timing.on_cpu
    timers = {name: clock(calls, seconds) for name, calls in rivals.items()}
    if peers and setting.on_gpu and find_spec("flag_gems"):
        timers["FlagGems"] = _with_flag_gems(lambda: clock(rivals["torch"], seconds))
    row = {"workload": workload.name, "size": size, "n": n, "bytes": moved, "skipped": skipped}
    row["eager"] = timing.medians(timers, setting.rounds)
    if setting.on_gpu and cases[0].captures:
        timers = {name: timing.in_graph(rivals[name], seconds) for name in captured}
        row["graph"] = timing.medians(timers, setting.rounds)
    return row


def no_results(setting: Setting) -> dict[str, Any]:
    """What `report.py` reads, before any workload is timed."""
    return {
        "backend": tritonops.describe_backend(setting.device),
        "rehearsal": setting.rehearsal,
        "versions": {"torch": str(torch.__version__), "triton": triton.__version__},
        "host": f"{platform.machine()}, {torch.get_num_threads()} thread(s)",
        "copy_bandwidth": copy_bandwidth(setting) if setting.on_gpu else None,
        "rows": {},
        "failures": {},
    }


def add_row(results: dict[str, Any], name: str, measured: Callable[[], dict[str, Any]]) -> None:
    """Record and print what `measured` gives, or how it fails."""
    try:
        results["rows"][name] = measured()
        tqdm.write(f"{name}: {report.line(results['rows'][name])}")
    except Exception:
        results["failures"][name] = traceback.format_exc()
        tqdm.write(f"FAILED {name}:\n{results['failures'][name]}")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_setting_arguments(parser)
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--size", choices=["small", "large"], help="only this one of the two")
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    setting = setting_of(args)
    args.out.mkdir(parents=True, exist_ok=True)
    workloads = available([w for w in WORKLOADS if re.search(args.filter, w.name)], setting)
    times_files = re.search(args.filter, "files") is not None
    if not workloads and not times_files:
        parser.error(
            f"no workload matches; there are {', '.join(w.name for w in WORKLOADS)}, files"
        )
    sizes = dict.fromkeys(map(setting.size, [args.size] if args.size else ["large", "small"]))
    cases = [(workload, size) for size in sizes for workload in workloads]
    # Compiling takes most of the time, so against a deadline everything else comes first.
    jobs = [(*case, False) for case in cases] if args.no_compile or setting.on_gpu else []
    if not args.no_compile:
        jobs += [(*case, True) for case in cases[: 1 if setting.rehearsal else None]]
    results = no_results(setting)
    for workload, size, compiled in tqdm(jobs, "Benchmarks"):
        name = f"{workload.name}, {size}"
        if time.monotonic() > setting.deadline:
            results.setdefault("out_of_time", []).append(name + " with torch.compile" * compiled)
        else:
            add_row(results, name, partial(measure, workload, size, setting, compiled))
            report.write(results, args.out)  # so that an interrupt loses nothing
    if times_files and time.monotonic() < setting.deadline:
        results["files"] = files.compare(2**20 if setting.rehearsal else 2**30, args.out, 7)
    print(report.write(results, args.out))
    report.draw(results, args.out)
    if results["failures"]:
        raise SystemExit(f"These failed: {'; '.join(results['failures'])}")


if __name__ == "__main__":
    main()

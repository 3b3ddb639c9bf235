"""Times each workload beside its rivals, on whatever device is there: `make bench`."""

import argparse
import gc
import json
import platform
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from tqdm import tqdm

import simulator
import tritonops
from perf import files, report, stopwatch, summary, timing
from perf.case import Case, Workload, random_data
from perf.gpu_check import RESTART
from perf.workloads import WORKLOADS
from perf.workloads.families import in_rounds

PAST_L2_BYTES = 2**27  # over twice an H100's L2 cache
MOST_COPIES = 8  # of a case; one that is still smaller is bound by its launches anyway
MOST_COPIED_BYTES = 2**31  # a case that holds more than this is not built again
GPU_ROUNDS, CPU_ROUNDS = (0.003, 9), (0.02, 11)  # the seconds of one, and how many
FORM_SECONDS = 0.05  # allowed for each form of a kernel that Inductor times
SAMPLED = 13  # a forecast takes one in so many of the later rows; odd, so as to get both sizes


class Setting(NamedTuple):
    device: torch.device
    rehearsal: bool  # the GPU is the simulator, so sizes are cut and times mean nothing
    round_seconds: float
    rounds: int
    deadline: float  # by `time.monotonic`; nothing is started later

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def tiny(self) -> bool:
        """A rehearsal that only shows that everything runs, and forecasts no times."""
        return self.rehearsal and not stopwatch.running()

    def n(self, workload: Workload, size: str) -> int:
        if self.tiny:
            return workload.sizes.tiny
        n = getattr(workload.sizes, size)
        return min(n, 2 * workload.sizes.small) if self.rehearsal else n


class Row(NamedTuple):
    workload: Workload
    size: str
    stands_for: float = 1  # of a real run's rows

    @property
    def name(self) -> str:
        return f"{self.workload.name}, {self.size}"


def add_setting_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("filter", nargs="?", default="", help="a pattern for workload names")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1, help="for torch on a CPU")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start nothing later")


def setting_of(args: argparse.Namespace) -> Setting:
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    device, rehearsal = torch.device(args.device), bool(simulator.wanted_gpus())
    rounds = (0, 1) if rehearsal else GPU_ROUNDS if device.type == "cuda" else CPU_ROUNDS
    return Setting(device, rehearsal, *rounds, time.monotonic() + 60 * args.minutes)


def rows_of(workloads: Sequence[Workload], setting: Setting) -> tuple[list[Row], list[Row]]:
    """The first round, with a small and a large row for each family, and the later ones."""
    has_cupy = setting.on_gpu and not setting.rehearsal and find_spec("cupy")
    rounds = in_rounds([each for each in workloads if has_cupy or "cupy" not in each.name])
    sizes = ["small"] if setting.tiny else ["small", "large"]
    rows = [Row(workload, size) for each in rounds for workload in each for size in sizes]
    count = len(sizes) * len(rounds[0]) if rounds else 0
    first, later = rows[:count], rows[count:]
    if setting.rehearsal and not setting.tiny:
        sample = later[::SAMPLED]
        later = [row._replace(stands_for=len(later) / len(sample)) for row in sample]
    return first, later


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


def _untimed_forms() -> Any:
    """In a rehearsal Inductor compiles each form of a kernel, but does not simulate its timing."""

    def timed(*args: Any, **options: Any) -> float:
        stopwatch.add_host_time(FORM_SECONDS)
        return 1.0

    return mock.patch("torch._inductor.runtime.triton_heuristics.CachingAutotuner.bench", timed)


def compiled(cases: Sequence[Case]) -> list[timing.Call]:
    """Torch's calls through `torch.compile`. Each has run once."""
    from torch._inductor import config

    # Processes that compile side by side share the GPU, so their choice among forms is not kept.
    config.autotune_local_cache = False
    torch.compiler.reset()
    for case in cases:
        case.torch()  # which makes what it makes only once
    calls = [torch.compile(case.torch, dynamic=False) for case in cases]
    with _untimed_forms() if simulator.wanted_gpus() else nullcontext():
        for call in calls:
            call()
    return calls


def measure(row: Row, setting: Setting, compiles: bool, figures: dict[str, Any]) -> None:
    """Put each rival's seconds for a call into `figures`, which keeps what came before an error."""
    n, seconds = setting.n(row.workload, row.size), setting.round_seconds
    cases, moved = checked_cases(row.workload, n, setting)
    figures |= {"workload": row.workload.name, "size": row.size, "n": n, "bytes": moved}
    figures |= {"instead": cases[0].instead, "compiled": compiles or not cases[0].compiles}
    figures |= {"skipped": [], "failed": {}}
    clock = timing.eager if setting.on_gpu else timing.on_cpu
    calls = {"tritonops": [case.ours for case in cases], "torch": [case.torch for case in cases]}
    timers = {"tritonops": clock(calls["tritonops"], seconds)}

    def rival(each: Iterable[timing.Call]) -> timing.Timer:
        return timing.eager_or_once(each, seconds) if setting.on_gpu else clock(list(each), seconds)

    def by_compiler() -> timing.Timer:
        calls["torch.compile"] = compiled(cases)
        return clock(calls["torch.compile"], seconds)

    makers = {"torch": lambda: rival(calls["torch"])}
    if compiles and cases[0].compiles:
        makers["torch.compile"] = by_compiler
    for name in cases[0].others:
        makers[name] = lambda name=name: rival(case.others[name]() for case in cases)
    if setting.on_gpu and find_spec("flag_gems"):
        makers["FlagGems"] = lambda: _with_flag_gems(makers["torch"])
    for name, make in makers.items():
        try:
            timers[name] = make()
        except ImportError:
            figures["skipped"].append(name)
        except Exception:
            figures["failed"][name] = traceback.format_exc()
    figures["once"] = [name for name, timer in timers.items() if isinstance(timer, timing.Once)]
    figures["eager"] = timing.medians(timers, setting.rounds)
    if setting.on_gpu and cases[0].captures:
        captured = [name for name in calls if name in timers][: None if cases[0].compiles else 1]
        timers = {name: timing.in_graph(calls[name], seconds) for name in captured}
        figures["graph"] = timing.medians(timers, setting.rounds)
    if setting.rehearsal:
        # At worst, another library's two calls loop over the rows.
        peers = sum(figures["eager"].get(name, 0) for name in cases[0].others)
        stopwatch.add_host_time(2 * peers * (getattr(row.workload.sizes, row.size) / n - 1))
        count = len(figures["eager"]) + len(figures.get("graph", ()))
        stopwatch.add_host_time(count * GPU_ROUNDS[0] * GPU_ROUNDS[1])


def release_memory() -> None:
    """Of the cases that are done with. What stays, such as modules, is not gone through again."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    gc.collect()
    gc.freeze()


def usable(device: torch.device) -> bool:
    """Whether the process can go on. A kernel's fault or a failed capture breaks CUDA for good."""
    try:
        torch.rand(1, device=device).item()
    except RuntimeError:
        return False
    return device.type != "cuda" or torch.cuda.current_stream() == torch.cuda.default_stream()


def no_results(setting: Setting) -> dict[str, Any]:
    """What `report.py` reads, before any workload is timed."""
    return {
        "backend": tritonops.describe_backend(setting.device),
        "rehearsal": setting.rehearsal,
        "versions": {"torch": str(torch.__version__), "triton": triton.__version__},
        "host": f"{platform.machine()}, {torch.get_num_threads()} thread(s)",
        "copy_bandwidth": copy_bandwidth(setting) if setting.on_gpu else None,
        "wanted": [],
        "rows": {},
        "failures": {},
    }


def add_row(results: dict[str, Any], row: Row, setting: Setting, compiles: bool, out: Path) -> bool:
    """Measure, print and save a row, and say whether all of it worked."""
    figures, errors = dict[str, Any](), []
    results["failures"][row.name] = "The process ended during this row."
    report.write(results, out)
    try:
        measure(row, setting, compiles, figures)
    except Exception:
        errors.append(traceback.format_exc())
    finally:
        del results["failures"][row.name]
        errors += [f"{name}: {error}" for name, error in figures.pop("failed", {}).items()]
        if "eager" in figures:
            results["rows"][row.name] = figures
            tqdm.write(f"{row.name}: {report.line(figures)}")
        if errors:
            results["failures"][row.name] = "\n".join(errors)
            tqdm.write(f"FAILED {row.name}:\n{results['failures'][row.name]}")
        report.write(results, out)
        sys.stdout.flush()
    return not errors


def add_files(results: dict[str, Any], setting: Setting, out: Path) -> None:
    size, repeats = (2**20, 1) if setting.tiny else (2**28, 3) if setting.on_gpu else (2**30, 7)
    results["files"] = []
    for row in files.compare(size, setting.device, out, repeats):
        results["files"].append(row)
        print(f"files: {report.file_cells(row)}", flush=True)
        report.write(results, out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_setting_arguments(parser)
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--size", choices=["small", "large"], help="only this one of the two")
    parser.add_argument("--first", action="store_true", help="only one workload of each family")
    parser.add_argument("--summary", action="store_true", help="only the manual's table")
    parser.add_argument("--resume", action="store_true", help="add to the results in --out")
    parser.add_argument("--compiled", type=Path, help="compile only what perf.precompile did there")
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    setting, saved, failed = setting_of(args), args.out / "bench.json", []
    args.out.mkdir(parents=True, exist_ok=True)
    first, later = rows_of([w for w in WORKLOADS if re.search(args.filter, w.name)], setting)
    times_files = re.search(args.filter, "files") is not None
    if not first and not times_files:
        parser.error(
            f"no workload matches; there are {', '.join(w.name for w in WORKLOADS)}, files"
        )
    resumes = args.resume and saved.exists()
    results = json.loads(saved.read_text()) if resumes else no_results(setting)
    rows = [row for row in first + later if args.size in (None, row.size)]
    if args.summary:
        rows = [row for row in rows if row.name in {name for _, name, _ in summary.HEADLINES}]
    results["wanted"] = list(dict.fromkeys(results["wanted"] + [row.name for row in rows]))
    for row in tqdm([row for row in rows if row in first or not args.first], "Benchmarks"):
        cached = not args.compiled or (args.compiled / row.name).exists()
        compiles = cached and not args.no_compile
        before = results["rows"].get(row.name)
        if row.name in results["failures"] or (before and (before["compiled"] or not compiles)):
            continue
        if time.monotonic() > setting.deadline:
            break
        with stopwatch.standing_for(row.stands_for):
            failed += [row.name] * (not add_row(results, row, setting, compiles, args.out))
            release_memory()
        if row.name in failed and not usable(setting.device):
            print("CUDA is broken in this process; --resume goes on in another", flush=True)
            sys.exit(RESTART)
    if times_files and time.monotonic() < setting.deadline:
        add_files(results, setting, args.out)
    text = report.write(results, args.out)
    if not args.resume:  # perf.report draws and prints results that were made in parts
        report.draw(results, args.out)
        print(text)
    if failed:
        raise SystemExit(f"These failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()

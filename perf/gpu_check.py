"""All that needs a GPU, in under 10 minutes, with this Python and no network: `make gpu-check`.

The most valuable results come first. Each check is a process of its own, in a stage with its own
share of the time, so that neither a failure nor a broken CUDA context stops the rest. Timings run
alone, after other processes have compiled their kernels side by side. Every line goes to the
console and to check.log as it comes. The folder also gets summary.txt and the benchmarks' files.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from threading import Event, Lock, Thread
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
CORES = len(os.sched_getaffinity(0))
# A rehearsal hides these, as a machine with a GPU may have none of them.
OPTIONAL = """accelerate ale_py av cpprb cupy cv2 datasets expecttest flag_gems gymnasium
    huggingface_hub lightning matplotlib mlxtend onnxscript pandas PIL polars pyarrow
    pytorch_metric_learning skimage stable_baselines3 tensordict timm torchrl torchvision
    transformers"""
GRACE_SECONDS = 5  # for a check that is interrupted to print what it has
EVERY_KERNEL = "from tests.support.calls import *; use_every_kernel(); torch.cuda.synchronize()"


class Check(NamedTuple):
    name: str
    command: Sequence[str]
    paced: bool = False  # takes --minutes, and starts nothing after them
    needed: bool = True  # or it only saves later checks time, and may run out of its own


class Stage(NamedTuple):
    checks: Sequence[Check]  # these run side by side
    end: float  # seconds from the start of the first stage, so time left over is passed on
    spare: Sequence[Check] = ()  # these get the cores that are left, until the checks have ended


class Report:
    """The clock, and the console, log and summary, which are written a line at a time."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._log, self._summary = folder / "check.log", folder / "summary.txt"
        for path in (self._log, self._summary):
            path.write_text("")
        self._lock, self._start = Lock(), time.monotonic()
        self.cancelled, self.stage_ended = Event(), Event()

    def seconds_until(self, end: float) -> float:
        over = self.cancelled.is_set() or self.stage_ended.is_set()
        return 0 if over else self._start + end - time.monotonic()

    def write(self, name: str, text: str, *, in_summary: bool = False) -> None:
        line = f"{time.monotonic() - self._start:4.0f} s [{name}] {text.rstrip()}"
        with self._lock:
            for path in (self._log, self._summary)[: 1 + in_summary]:
                with path.open("a") as file:
                    print(line, file=file)
            print(line, flush=True)

    def summary(self) -> str:
        return self._summary.read_text()


def _watch(process: subprocess.Popen[str], end: float, report: Report, timed_out: Event) -> None:
    """Interrupt the process when its time is up, and leave none of its children running."""
    while process.poll() is None and report.seconds_until(end) > 0:
        time.sleep(0.1)
    if process.poll() is None:
        timed_out.set()
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _outcome(check: Check, end: float, report: Report) -> str:
    if (seconds := report.seconds_until(end)) <= 0:
        return "not reached in time"
    pace = ["--minutes", f"{0.8 * seconds / 60:.2f}"] * check.paced
    process = subprocess.Popen(
        [*check.command, *pace],
        cwd=ROOT,
        env=os.environ | {"PYTHONUNBUFFERED": "1", "TQDM_DISABLE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    )
    timed_out = Event()
    Thread(target=_watch, args=(process, end, report, timed_out)).start()
    with process:
        for line in process.stdout or ():
            report.write(check.name, line, in_summary=line.startswith(("FAILED", "SKIPPED")))
    return "ran out of time" if timed_out.is_set() else "failed" if process.returncode else "passed"


def run(stages: Sequence[Stage], report: Report) -> bool:
    """Run every check, whatever became of the earlier ones, and say whether all passed."""

    def passes(check: Check, end: float) -> bool:
        outcome = _outcome(check, end, report)
        report.write(check.name, outcome, in_summary=True)
        return outcome == "passed" or not (check.needed or outcome == "failed")

    passed: list[bool] = []
    for checks, end, spare in stages:
        with ThreadPoolExecutor(CORES) as pool:
            outcomes = [pool.submit(passes, check, end) for check in (*checks, *spare)]
            wait(outcomes[: len(checks)])
            report.stage_ended.set()
        report.stage_ended.clear()
        passed += [outcome.result() for outcome in outcomes]
    return all(passed)


def _tests(rehearse: bool) -> list[Check]:
    """Whole files, in enough processes to keep every core busy. Those for a GPU come first."""
    files = sorted(
        ROOT.glob("tests/*/test_*.py"), key=lambda path: (path.parent.name != "gpu", path)
    )
    # CI runs the wide sweeps elsewhere. The last marker is for tests on the CPU.
    chosen = "not wide and " * rehearse + "not integration and not simulator"
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "--tb=short", "--print-failures"]
    count = min(2 * CORES, len(files))
    return [
        Check(f"tests {i + 1}", [*command, "-m", chosen, *map(str, files[i::count])])
        for i in range(count)
    ]


def _sanitizers(report: Report) -> list[Check]:
    program = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if not program:
        report.write("compute-sanitizer", "skipped: it is not installed", in_summary=True)
        return []
    # With torch's caching allocator, an overrun would stay inside one large allocation.
    start = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", program, "--error-exitcode=1"]
    return [
        Check(tool, [*start, f"--tool={tool}", sys.executable, "-c", EVERY_KERNEL])
        for tool in ("memcheck", "racecheck")
    ]


def stages(rehearse: bool, out: Path, scratch: str, report: Report) -> list[Stage]:
    python = [sys.executable, *["-m", "simulator"] * rehearse]

    def compiling(what: str, parts: int) -> list[Check]:
        command = [*python, "-m", "perf.precompile", what, str(parts)]
        return [
            Check(f"compiling {what} {i + 1}", [*command, str(i)], needed=False)
            for i in range(parts)
        ]

    def timing(name: str, module: str, *arguments: str) -> list[Check]:
        return [Check(name, [*python, "-m", module, *arguments], paced=True)]

    headline = compiling("headline", min(CORES // 2, 8))
    # The cores that the headline leaves free start on the rest, until it is compiled.
    rest = compiling("rest", max(CORES - len(headline) - 1, 1))
    # The simulator checks bounds itself.
    every_kernel = [Check("every kernel", [*python, "-c", EVERY_KERNEL])]
    plan = [
        Stage([*headline, Check("launch", [*python, "-m", "tritonops"])], 110, spare=rest),
        Stage(timing("headline", "perf.headline", "--out", str(out)), 170),
        Stage(
            [*(every_kernel if rehearse else _sanitizers(report)), *rest, *_tests(rehearse)], 370
        ),
        Stage(timing("on host", "perf.on_host", "--out", str(out)), 410),
        Stage(timing("bench", "perf.bench", "^(?!files)", "--out", str(out)), 510),
        Stage(timing("sweep", "perf.sweep"), 550),
        Stage(timing("files", "perf.bench", "^files$", "--out", scratch), 580),
    ]
    return [stage._replace(end=stage.end * 10) for stage in plan] if rehearse else plan


def _environment(rehearse: bool, scratch: Path) -> dict[str, str]:
    # Inductor would move Triton's cache, which all processes must share, and start a pool in each.
    cache = os.environ.get("TRITON_CACHE_DIR") or os.path.expanduser("~/.triton/cache")
    common = {
        "TRITON_CACHE_DIR": cache,
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    if not rehearse:
        return common
    hiding = f"import sys\nsys.modules.update(dict.fromkeys({OPTIONAL.split()}))\n"
    (scratch / "sitecustomize.py").write_text(hiding)
    return common | {"SIMULATOR_GPUS": "1", "PYTHONPATH": str(scratch)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rehearse", action="store_true", help="tiny, on the simulator")
    parser.add_argument("--out", type=Path, default=Path("out/gpu-check"))
    args = parser.parse_args()
    report = Report(args.out)
    if not (args.rehearse or import_module("torch").cuda.is_available()):
        parser.error("there is no GPU; --rehearse runs the same steps on the simulator")
    signal.signal(signal.SIGINT, lambda *_: report.cancelled.set())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(_environment(args.rehearse, Path(scratch)))
        passed = run(stages(args.rehearse, args.out.resolve(), scratch, report), report)
    headline = args.out / "headline.md"
    print(f"\n{report.summary()}\n{headline.read_text() if headline.exists() else ''}")
    print(f"Results: {args.out}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()

"""The short table and chart of wins and losses that docs/performance.md leads with."""

from pathlib import Path
from typing import Any, NamedTuple

from perf.case import markdown

FLATTENING = "DataCollatorWithFlattening"
# The work in words, its row in the benchmark, and the peers to show.
HEADLINES = [
    ("an epoch of 60,000 MNIST images", "loader-epoch, large", ["DataLoader", "torch"]),
    ("crop, flip and cutout of 256 CIFAR images", "augment-cifar, small", ["torchvision", "torch"]),
    ("ImageNet's resized crop of 64 photos", "imagenet-photos, large", ["torchvision"]),
    ("two views with colours, of 8 images", "two-views-antialias, small", ["torchvision"]),
    ("converting 8 BGRA frames", "frames-bgra, small", ["torch"]),
    ("letterboxing 2 NV12 frames of 1080p", "nv12-letterbox, small", ["OpenCV"]),
    ("Mixup of 8 images", "mix, small", ["torch"]),
    ("an epoch of padded text", "ragged-epoch-32, large", ["DataCollatorWithPadding", "torch"]),
    ("an epoch of packed text", "ragged-epoch-packs, large", [FLATTENING, "torch"]),
    ("balanced batches of 2,756 labels", "sampler-labels, large", ["MPerClassSampler"]),
    ("distances and mining for 96 rows", "mine-batch, small", ["BatchHardMiner"]),
    ("triplets for 64 MNIST images", "triplets-mnist-10, small", ["torch"]),
    ("replay add, one environment", "replay-add-one, large", ["Stable-Baselines3"]),
    ("replay sample(256)", "replay-cartpole, large", ["Stable-Baselines3", "TorchRL", "torch"]),
    ("replay sample(32) of Atari steps", "replay-atari, small", ["Stable-Baselines3", "TorchRL"]),
    ("a million steps into replay", "replay-extend, large", ["TorchRL", "torch"]),
    ("the same with shared observations", "replay-extend-shared, large", ["torch"]),
    ("prioritised add, sample and update", "replay-prioritised-cycle, large", ["cpprb"]),
    ("256 steps with hindsight goals", "replay-hindsight, large", ["Stable-Baselines3"]),
    ("gae of 2,048 steps, 8 environments", "gae-long, small", ["Stable-Baselines3"]),
    ("gae of 32 steps, 4,096 environments", "gae-wide, small", ["Stable-Baselines3"]),
    ("argmax of 256 rows of bfloat16 logits", "argmax-logits, large", ["torch"]),
    ("max_abs of 128 MB", "max-abs-whole, large", ["abs().amax()"]),
    ("top 50 of 256 rows of logits", "topk-vocabulary, large", ["torch"]),
    ("quantising 2 MB to fp8", "quantize-1x128, small", ["torch"]),
    ("stochastic rounding of 4 MB", "cast-stochastic, small", ["torch"]),
    ("concat of 24 maps, 3 MB", "concat-densenet, small", ["torch"]),
    ("the same, 200 MB", "concat-densenet, large", ["torch"]),
    ("gather of 256 short rows", "gather-16-bytes, small", ["torch"]),
    ("a small DenseNet's step", "densenet-step, small", ["torch"]),
]


class Comparison(NamedTuple):
    work: str
    peer: str
    ours: float  # seconds
    theirs: float


def comparisons(results: dict[str, Any]) -> list[Comparison]:
    """The headlines that these results hold."""
    return [
        Comparison(
            work, "plain torch" if peer == "torch" else peer, times["tritonops"], times[peer]
        )
        for work, name, peers in HEADLINES
        for peer in peers
        if peer in (times := results["rows"].get(name, {}).get("eager", {}))
    ]


def table(rows: list[Comparison]) -> str:
    def micro(seconds: float) -> str:
        return f"{seconds * 1e6:,.{0 if seconds >= 1e-4 else 1}f}"

    return markdown(
        [
            {
                "work": row.work,
                "peer": row.peer,
                "ours, µs": micro(row.ours),
                "theirs, µs": micro(row.theirs),
                "our speed over theirs": f"{row.theirs / row.ours:.2f}",
            }
            for row in rows
        ]
    )


def chart(rows: list[Comparison], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 1.1 + 0.26 * len(rows)), layout="constrained")
    axes, speeds = figure.subplots(), [row.theirs / row.ours for row in rows]
    colours = ["#2a7ab0" if speed >= 1 else "#d0702a" for speed in speeds]
    labels = [f"{row.work}, against {row.peer}" for row in rows]
    bars = axes.barh(labels, [speed - 1 for speed in speeds], left=1, color=colours)
    axes.bar_label(bars, [f"{speed:.2f}" for speed in speeds], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(*speeds, 1) / 2, max(*speeds, 1) * 2))
    axes.set_xlabel("our speed over the peer's; left of 1 is a loss")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params("y", labelsize=8, length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.invert_yaxis()
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=110)

"""Loading a saved state into an optimizer or a scheduler. Torch itself checks next to nothing."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Adafactor, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tritonops._checkpoint.reader import CPU, StoredTensor
from tritonops._checkpoint.report import Report, listed
from tritonops._checkpoint.tree import read_all
from tritonops._runtime.internals import has_own_loading_code, pytree

_STOCK = "torch.optim."
# The state of torch's fused steps that has a value for each element of a parameter.
_MOMENTS = frozenset({"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "sum"})


def load_optimizer(optimizer: Optimizer, state: Any, where: str, report: Report) -> None:
    """Call `load_state_dict`, and refuse now what would only surface in a later step."""
    options = optimizer.defaults.keys() & optimizer.param_groups[0].keys()
    groups = list(optimizer.param_groups)
    usual = isinstance(state, dict) and state.keys() >= {"state", "param_groups"}
    usual = usual and not has_own_loading_code(optimizer)  # a hook matches parameters as it likes
    if usual:
        state = state | {"param_groups": _matched(optimizer, state["param_groups"], where, report)}
    # Torch moves what it has a place for. A hook comes before that, and a step stays on the host.
    device = groups[0]["params"][0].device if has_own_loading_code(optimizer) else CPU
    moments = [x for x in pytree.tree_leaves(state) if isinstance(x, StoredTensor) and x.shape]
    optimizer.load_state_dict(read_all(state, CPU, {x: x.read(device) for x in moments}))
    for old, new in zip(groups, optimizer.param_groups):  # torch moves state, but not a tensor lr
        for name, value in old.items():
            if isinstance(value, Tensor) and isinstance(new.get(name), Tensor):
                new[name] = new[name].to(value.device)
    if missing := options - optimizer.param_groups[0].keys():
        raise ValueError(f"the saved state is another optimizer's: it lacks {sorted(missing)}")
    _fit_state(optimizer)
    if usual:
        _note_placed(optimizer, state, where, report)


def _matched(optimizer: Optimizer, saved: Any, where: str, report: Report) -> Any:
    """The saved groups, with named parameters in the order in which `optimizer` has them."""
    ours: list[Any] = [group.get("param_names") for group in optimizer.param_groups]
    theirs = [group.get("param_names") for group in saved]
    if ours == theirs or None in ours or None in theirs or len(ours) != len(theirs):
        return saved
    pairs = list(zip(ours, theirs))
    reordered = all(a == b or sorted(a) == sorted(set(b)) for a, b in pairs)
    if reordered and not isinstance(optimizer, LBFGS):  # whose state is one flat vector
        groups = []
        for names, group in zip(ours, saved):
            if names != group["param_names"]:
                numbers = dict(zip(group["param_names"], group["params"], strict=True))
                group = group | {"param_names": names, "params": [numbers[n] for n in names]}
            groups.append(group)
        return groups
    changed = [(a, b) for names in pairs for a, b in zip(*names) if a != b]
    old_names = {b for _, b in changed}
    if moved := [a for a, _ in changed if a in old_names]:
        raise ValueError(f"its parameters {listed(moved)} were saved in other groups or places")
    if changed:
        report.warnings.append(
            f"{where} names its parameters otherwise than the file, so they were matched by "
            f"position: {changed[0][0]!r} got the state of {changed[0][1]!r}"
        )
    return saved


def _fit_state(optimizer: Optimizer) -> None:
    """A fused step takes a parameter and its state for flat memory of one size and order."""
    stock = type(optimizer).__module__.startswith(_STOCK)
    stock = stock and not isinstance(optimizer, (LBFGS, Adafactor))  # they shape state as they like
    stock_step = getattr(type(optimizer).step, "__module__", "").startswith(_STOCK)
    for group in optimizer.param_groups:
        fused = group.get("fused")
        for parameter in group["params"] if stock_step or fused else ():
            entries = optimizer.state.get(parameter, {})
            for name, value in entries.items():
                if not isinstance(value, Tensor):
                    continue
                if name not in _MOMENTS and not (stock and value.dim()):
                    continue
                if value.shape != parameter.shape:
                    raise ValueError(
                        f"the saved {name} has shape {tuple(value.shape)}, and its parameter "
                        f"{tuple(parameter.shape)}"
                    )
                if fused and value.stride() != parameter.stride():
                    entries[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _note_placed(optimizer: Optimizer, state: dict[str, Any], where: str, report: Report) -> None:
    """Torch casts a parameter's state to that parameter's dtype, and AdamW sets an option."""
    for group, saved in zip(optimizer.param_groups, state["param_groups"]):
        for name, value in saved.items():
            if isinstance(value, bool) and group.get(name) is (not value):
                report.warnings.append(
                    f"{where} has {name}={not value}, but it was saved with {value}: the file may "
                    "be from another kind of optimizer"
                )
        for parameter, number in zip(group["params"], saved["params"]):
            entries, stored = optimizer.state.get(parameter), state["state"].get(number)
            if isinstance(entries, dict) and isinstance(stored, dict):
                for name, value in stored.items():
                    place = f"{where}['state'][{number}][{name!r}]"
                    report.note_placed(place, entries.get(name), value)


def check_scheduler(scheduler: LRScheduler, state: Any, where: str, report: Report) -> None:
    """A scheduler accepts any dict."""
    ours = scheduler.state_dict()
    if ours.keys().isdisjoint(state):
        raise ValueError("the saved state is not a scheduler's")
    missing, left_over = (
        [key for key in a if key not in b and not str(key).startswith("_") and key != "verbose"]
        for a, b in ((ours, state), (state, ours))
    )
    if missing and left_over:  # either alone is usual between versions of torch
        report.warnings.append(
            f"{where} got the state of another kind of scheduler: the file has "
            f"{listed(left_over)}, and lacks {listed(missing)}"
        )

"""mine_triplets: its checks, and its registration."""

from typing import Any, Literal

import torch
from torch import Tensor

from tritonops._core.host import as_tensor
from tritonops._core.layout import Layout, dense
from tritonops._ops.mining.labels import Labels
from tritonops._ops.mining.on_cpu import mine_on_cpu
from tritonops._ops.mining.plan import plan_mining
from tritonops._ops.mining.reference import Arguments, mine
from tritonops._runtime.autograd import NO_GRADIENT
from tritonops._runtime.call import Call
from tritonops._runtime.executor import MISS
from tritonops._runtime.library import Operator, batch_first

MODES = ("hard", "semihard", "easy")


def mine_triplets(
    distances: Tensor,
    labels: Any,
    candidate_labels: Any = None,
    *,
    mode: Literal["hard", "semihard", "easy"] = "hard",
    ids: Any = None,
    candidate_ids: Any = None,
    ignore_label: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Pick a positive and a negative for each row of a distance matrix. No gradient.

    Of equal distances the lowest column wins, and -0.0 equals 0.0. A NaN distance is never picked;
    an infinite one is an ordinary candidate. Output shapes never depend on the labels.

    | mode | positive | negative |
    |---|---|---|
    | `"hard"` | the farthest | the nearest |
    | `"semihard"` | the farthest | the nearest beyond that positive, or else the farthest |
    | `"easy"` | the nearest | the nearest |

    Args:
        distances: `(N, M)` floats with any strides, from rows to candidates. Negate similarities.
        labels: N integers or whole floats, as a tensor, array or list of shape `(N,)` or `(N, 1)`.
            A fractional one raises `ValueError` on the host, and trips a device-side assertion on a
            GPU.
        candidate_labels: M labels. Without them the candidates are the rows themselves, and a row
            is not its own positive.
        mode: One of the modes above.
        ids: N integers that identify the items. A candidate with the row's id is not a positive.
        candidate_ids: M ids. With `candidate_labels`, give both kinds of ids or neither.
        ignore_label: Candidates with this label are never picked, and rows with it are not valid.
            Use it for the empty slots of a memory. Each new value compiles a kernel.

    Returns:
        `(positive, negative, valid)`, each of shape `(N,)`. These are two int64 column indices, and
        whether the row has both. A row that is not valid gets columns 0 and 0.

    Examples:
        >>> points = torch.tensor([[0.0], [1.0], [3.0], [7.0]])
        >>> tritonops.mine_triplets(torch.cdist(points, points), [5, 5, 5, 8])
        (tensor([2, 2, 0, 0]), tensor([3, 3, 3, 0]), tensor([ True,  True,  True, False]))
    """
    if type(distances) is Tensor and distances.requires_grad:  # quicker than autograd's route
        distances = distances.detach()
    mined = _attempt(distances, labels, candidate_labels, mode, ids, candidate_ids, ignore_label)
    if mined is not MISS:
        return mined
    _check_mode(mode)
    given = Labels(labels, candidate_labels, ids, candidate_ids, ignore_label)
    if not isinstance(distances, torch.fx.Proxy):
        distances = as_tensor(distances, "distances")
        given = given.beside(distances.device)
    return _mine(distances, *given[:2], mode, *given[2:])


def _check_mode(mode: Any) -> None:
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"mode is {mode!r}; give 'hard', 'semihard' or 'easy'")


def _results(args: Arguments) -> tuple[Layout, ...]:
    distances = args.distances
    _check_mode(args.mode)
    if not distances.dtype.is_floating_point:
        raise TypeError(f"distances is {distances.dtype}; give a floating dtype")
    shape = tuple(distances.shape)
    if len(shape) != 2:
        raise ValueError(f"distances has shape {shape}; give a matrix of (rows, candidates)")
    if args.candidate_labels is None:
        if args.candidate_ids is not None:
            raise ValueError("candidate_ids is given without candidate_labels; give both, or ids")
        if shape[0] != shape[1]:
            raise ValueError(f"distances has shape {shape}; give candidate_labels, or a square")
    args.given().check(shape[0], None if args.candidate_labels is None else shape[1])
    dtypes = (torch.int64, torch.int64, torch.bool)
    return tuple(dense(shape[:1], dtype, distances.device) for dtype in dtypes)


def _on_cpu(call: Call, outs: Any, args: Arguments) -> Any:
    if not args.distances.numel:
        return None
    call.torch(mine_on_cpu, list(outs), args)
    return outs


def _vmap(size: int, dims: Any, args: Arguments) -> tuple[Tensor, ...]:
    """One call for each matrix."""
    if size == 0:
        none = args.distances.new_empty(batch_first(args.distances, dims[0], 0).shape[:2])
        return none.long(), none.long(), none.bool()
    return _operator.one_by_one(size, dims, *args)


_operator = Operator(
    "mine_triplets(Tensor distances, Tensor labels, Tensor? candidate_labels=None, "
    "str mode='hard', Tensor? ids=None, Tensor? candidate_ids=None, int? ignore_label=None) "
    "-> (Tensor, Tensor, Tensor)",
    result=_results,
    reference=mine,
    plan=plan_mining,
    on_cpu=_on_cpu,
    check_values=lambda args: args.given().check_values(),
    gradient=NO_GRADIENT,
    vmap=_vmap,
    arguments=Arguments,
)
_mine, _attempt = _operator.call, _operator.attempt

"""`share_grad`, and reading and setting a gradient that may be shared."""

import weakref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tritonops._core.checks import check_storage
from tritonops._runtime.atomic import uninterrupted
from tritonops._tensors.checks import check_tensor

_groups = WeakIdKeyDictionary()  # for each tensor that shares its gradient, its `_Group`


def share_grad(dst: Tensor, src: Tensor) -> None:
    """Make two tensors accumulate into one gradient, which starts as that of `src`.

    Further calls add tensors to the group. Clearing or replacing one member's gradient does so for
    all, by the next backward pass. Members cannot be resized. A function that visits every
    parameter, such as `clip_grad_norm_`, meets the gradient once for each member. Copies and
    checkpoints do not keep the sharing.

    Args:
        dst: A leaf that requires grad. Its present gradient is dropped.
        src: Another such leaf, of the same shape, dtype and device.

    Returns:
        None.

    Examples:
        >>> a, b = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
        >>> tritonops.share_grad(a, b)
        >>> (a + 2 * b).sum().backward()
        >>> a.grad is b.grad, a.grad.tolist()
        (True, [3.0, 3.0])
    """
    for name, t in (("dst", dst), ("src", src)):
        check_tensor(name, t)
        if not (t.is_leaf and t.requires_grad):
            raise ValueError(f"{name} accumulates no gradient; give a leaf that requires grad")
    ours, theirs = (f"{t.dtype} of shape {tuple(t.shape)} on {t.device}" for t in (dst, src))
    if ours != theirs:
        raise ValueError(f"dst is {ours} and src is {theirs}; a shared gradient must fit both")
    grad = checked_grad("src", src)
    with uninterrupted():
        group = _group(src)
        for member in _group(dst).members():
            group.add(member)
        group.assign(grad)


def shares_grad(t: Tensor) -> bool:
    return t in _groups and len(_groups[t].members()) > 1


def grad_of(t: Tensor) -> Tensor | None:
    if t in _groups:
        _groups[t].settle()
    return t.grad if t.is_leaf or t.retains_grad else None


def checked_grad(name: str, t: Tensor) -> Tensor | None:
    """The gradient of `t`, which is about to be read or written."""
    grad = grad_of(t)
    if grad is not None and grad.layout == torch.strided:
        check_storage(f"{name}.grad", grad)
    return grad


def set_grad(t: Tensor, grad: Tensor | None) -> None:
    if t in _groups:
        _groups[t].assign(grad)
    else:
        t.grad = grad


class _Group:
    """Leaves with one gradient. It keeps neither them nor the gradient alive."""

    def __init__(self) -> None:
        self._members: list[weakref.ref[Tensor]] = []
        self._grad: weakref.ref[Tensor] | None = None

    def members(self) -> list[Tensor]:
        return [member for reference in self._members if (member := reference()) is not None]

    def add(self, t: Tensor) -> None:
        if _groups.get(t) is not self:
            self._members.append(weakref.ref(t))
            _groups[t] = self

    def assign(self, grad: Tensor | None) -> None:
        for member in self.members():
            member.grad = grad
        self._grad = None if grad is None else weakref.ref(grad)

    def settle(self) -> None:
        """If one member's gradient was cleared or replaced, do the same for the others."""
        known = self._grad and self._grad()
        for member in self.members():
            if member.grad is not known:
                return self.assign(member.grad)


def _group(t: Tensor) -> _Group:
    if t not in _groups:
        _Group().add(t)
        reference = weakref.ref(t)

        @torch.utils.hooks.unserializable_hook
        def settle(_: Tensor) -> None:
            _groups[reference()].settle()

        t.register_hook(settle)
        t.register_post_accumulate_grad_hook(lambda leaf: set_grad(leaf, leaf.grad))
    return _groups[t]

"""Batches for the causal language models of Hugging Face's transformers."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP

from tritonops._ops.read.ragged import PaddedRows
from tritonops.data import Packed, Packs, Padded

__all__ = ["CausalLM"]

_IGNORED = -100
_MASKS = ("attention_mask", "completion_mask", "assistant_masks")


class CausalLM:
    """A loader `transform` that turns a batch of tokens into the arguments of `model(**batch)`.

    The loader's data is one field of tokens, or a dict with `"input_ids"`. Labels are -100 on
    padding and on each row's first token. The optional fields below mask more. Any other field
    with `mask` in its name is refused, and the rest pass through.

    | field | labels are also -100 |
    |---|---|
    | `completion_mask`, `assistant_masks`, `attention_mask` | where it is 0 |
    | `labels` | where they already are |
    | `prompt_lengths`, one for each padded row | on that many tokens from the start |

    The result has `input_ids`, `labels` and `position_ids`. Padded rows add `attention_mask`, and
    packed rows add `use_cache` and FlashAttention's lengths. Pass all of them to the model.

    Args:
        model: The transformers model, needed for packed rows. It runs once on four tokens, to check
            that one row of a pack cannot affect the next. Bloom, MPT, Mamba and other recurrent or
            hybrid models fail this check, and need padded batches.
        check_packs: False accepts packed rows unchecked, for a model that you know separates them.

    Examples:
        >>> from tritonops.integrations.transformers import CausalLM
        >>> rows = tritonops.data.Ragged.from_rows([[5, 6, 7], [8, 9]])
        >>> next(iter(tritonops.data.DeviceDataLoader(rows, 2, transform=CausalLM())))["labels"]
        tensor([[-100,    6,    7],
                [-100,    9, -100]])
    """

    def __init__(self, model: Any = None, *, check_packs: bool = True) -> None:
        self._why_no_packs = ""
        if not check_packs:
            return
        if model is None:
            self._why_no_packs = (
                "some models ignore the boundaries between packed rows; give CausalLM(model) to "
                "check yours, or check_packs=False if you know that it separates them"
            )
        elif self._mixes_rows(model.module if isinstance(model, DDP) else model):
            self._why_no_packs = (
                f"{type(model).__name__} lets the rows of a pack see one another; leave out "
                "packed() or Pack(), so that the rows are padded"
            )

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _mixes_rows(self, model: Any) -> bool:
        """Whether the second row's logits have a gradient in the first row's embeddings.

        It is exactly 0 behind a mask. A comparison of logits would need a tolerance, and in
        bfloat16 a weak dependence is smaller than that.
        """
        if not hasattr(model, "get_input_embeddings"):
            raise TypeError(
                f"model is a {type(model).__name__}; give one of transformers, or check_packs=False"
            )
        table, embedded = model.get_input_embeddings(), []

        def watch(module: Any, inputs: Any, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()  # some models scale it in place

        values = ([7, 8, 5, 6], [0, 1, 0, 1], [0, 2, 4])
        tokens, positions, offsets = (torch.tensor(x, device=table.weight.device) for x in values)
        batch = self(Packed(tokens, positions, offsets.int(), 2))
        del batch["labels"]
        modes = {x: x.training for x in model.modules()}
        try:
            with table.register_forward_hook(watch):
                logits = model.eval()(**batch).logits
        finally:
            for module, mode in modes.items():
                module.training = mode
        (grad,) = torch.autograd.grad(logits[0, 2:].float().square().mean(), embedded[0])
        return bool(grad[0, :2].any())

    def __call__(self, batch: Any) -> dict[str, Any]:
        fields = dict(batch) if isinstance(batch, Mapping) else {"input_ids": batch}
        if not isinstance(tokens := fields.get("input_ids"), (Tensor, Padded, Packed, Packs)):
            raise TypeError("CausalLM needs one field of tokens, or a dict with 'input_ids'")
        given = {name: _values(x) for name, x in fields.items()}
        ids = given["input_ids"]
        if ids.dim() != 2 or ids.is_floating_point():
            raise ValueError(f"input_ids is {ids.dtype} of shape {tuple(ids.shape)}; give tokens")
        for name in (x for x in given if "mask" in str(x) and x not in _MASKS):
            raise ValueError(
                f"the field {name!r} would not mask the loss; name it completion_mask, or drop it"
            )
        for name in given.keys() & {"labels", *_MASKS}:
            if given[name].shape != ids.shape:
                raise ValueError(
                    f"{name} has shape {tuple(given[name].shape)}, but input_ids "
                    f"{tuple(ids.shape)}; give an entry for each token, padded or packed alike"
                )
        real = getattr(tokens, "mask", None)
        real = torch.ones_like(ids, dtype=torch.bool) if real is None else real
        real = real & given.pop("attention_mask").bool() if "attention_mask" in given else real
        if isinstance(tokens, (Packed, Packs)):
            if self._why_no_packs:
                raise ValueError(self._why_no_packs)
            if "prompt_lengths" in given:
                raise ValueError("packed rows cannot have prompt_lengths; give a completion_mask")
            # Attention tells rows apart by their positions, but only with no mask and no cache.
            positions, inputs = tokens.positions.view(ids.shape), {"use_cache": False}
            for side in "qk":  # for FlashAttention
                given[f"cu_seq_lens_{side}"] = tokens.offsets
                given[f"max_length_{side}"] = tokens.max_length
        else:
            positions, inputs = F.relu(real.cumsum(1) - 1), {"attention_mask": real}  # type: ignore[dict-item]
        learned = real & (positions > 0)
        if "prompt_lengths" in given:
            learned &= positions >= given.pop("prompt_lengths").long().view(len(ids), 1)
        for name in given.keys() & _MASKS:
            learned &= given.pop(name).bool()
        labels = given.get("labels", ids := ids.long()).long().where(learned, _IGNORED)
        if getattr(tokens, "mask", None) is not None:  # the pad value may be no token
            ids = ids * real
        return given | inputs | {"input_ids": ids, "labels": labels, "position_ids": positions}

    def _check_fields(self, fields: Mapping[str, Any]) -> None:
        """A loader asks this. A batch does not show what was cut from its rows."""
        tokens: Any = fields.get("data['input_ids']")
        for name in (f"data[{key!r}]" for key in ("labels", *_MASKS)):
            if all(isinstance(x, PaddedRows) for x in (tokens, fields.get(name))):
                ours, theirs = tokens.lengths.cpu(), fields[name].lengths.cpu()
                if not ours.equal(theirs) or tokens.pad[1:] != fields[name].pad[1:]:
                    raise ValueError(f"{name} needs the same lengths and padding as input_ids")
        if "data['prompt_lengths']" in fields and "end" in getattr(tokens, "pad", ()):
            raise ValueError(
                "prompt_lengths count from the start of a row, which keep='end' may cut off; give "
                "a completion_mask or labels"
            )


def _values(field: Any) -> Any:
    if isinstance(field, Packed):
        return field.values[None]
    return field.values if isinstance(field, (Padded, Packs)) else field

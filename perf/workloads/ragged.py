"""Workloads of rows that differ in length, with their usual rivals."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import tritonops
from perf.case import Case, Sizes, Workload, random_data
from perf.workloads.image import endless
from tritonops.data import DeviceDataLoader, Ragged
from tritonops.integrations.transformers import CausalLM


def _sentences(n: int) -> Tensor:
    """Lengths as a `LengthSampler` would group them."""
    return torch.randint(400, 501, (n,))


def _one_huge(n: int) -> Tensor:
    return torch.cat([torch.randint(4, (n - 1,)), torch.tensor([4000 * n])])


def batch(
    packs: bool,
    dtype: torch.dtype,
    step: tuple[int, ...],
    lengths_of: Callable[[int], Tensor],
    n: int,
    device: torch.device,
) -> Case:
    lengths = lengths_of(n)
    longest, total = int(lengths.max()), int(lengths.sum())
    values, offsets = random_data(device, dtype, total, *step), F.pad(lengths.cumsum(0), (1, 0))
    offsets, index = offsets.to(device), torch.randperm(n, device=device)

    def padded() -> tuple[Tensor, ...]:
        first, steps = offsets[index], torch.arange(longest, device=device)
        mask = steps < (lengths := offsets[index + 1] - first)[:, None]
        rows = values[(first[:, None] + steps) * mask]
        return rows.where(mask.view(n, longest, *[1] * len(step)), 0), mask, lengths

    def packed() -> tuple[Tensor, ...]:
        first, steps = offsets[index], torch.arange(total, device=device)
        starts = F.pad((offsets[index + 1] - first).cumsum(0), (1, 0))
        sample = torch.searchsorted(starts[1:], steps, right=True)
        positions = steps - starts[sample]
        return values[first[sample] + positions], positions, starts.int()

    operator, size = (tritonops.pack_rows, total) if packs else (tritonops.pad_rows, longest)
    ours = partial(operator, values, offsets, index, size)
    return Case(ours, packed if packs else padded, [values, offsets, index])


def epoch(size: int, n: int, device: torch.device) -> Case:
    """Sentences of 8 to 128 tokens, in shuffled batches that are padded to their longest."""
    lengths = torch.randint(8, 129, (n,))
    tokens = random_data(device, torch.int64, int(lengths.sum())) + 1
    rows = list(tokens.split(lengths.tolist()))
    loader = DeviceDataLoader(Ragged(tokens, lengths), size, shuffle=True)

    def last(items: Any, collate: Callable[..., Any]) -> Any:
        return deque(DataLoader(items, size, shuffle=True, collate_fn=collate), 1)[0]

    def with_mask(items: list[Tensor]) -> tuple[Tensor, Tensor]:
        values = pad_sequence(items, batch_first=True)
        return values, values != 0

    def by_transformers() -> Callable[[], Any]:
        from tokenizers import Tokenizer, models
        from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

        words = Tokenizer(models.WordLevel({"[PAD]": 0}))  # only its padding is used
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
        items = [{"input_ids": row.tolist()} for row in rows]
        return partial(last, items, DataCollatorWithPadding(tokenizer))

    def verify(padded: Any) -> None:
        assert padded.mask.equal(padded.values != 0) and padded.mask.sum(1).equal(padded.lengths)

    return Case(
        lambda: deque(loader, 1)[0],
        partial(last, rows, with_mask),
        [tokens] * 2,
        {"DataCollatorWithPadding": by_transformers},
        verify,
        compiles=False,
        captures=False,
    )


def _documents(n: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Tokens and lengths that fill about n packs of 2,048."""
    lengths = torch.empty(6 * n).log_normal_(5.5, 1).clamp_(1, 2048).long()
    return torch.randint(50_000, (int(lengths.sum()),), dtype=torch.int32, device=device), lengths


def packs(n: int, device: torch.device) -> Case:
    """Plain torch has each token's place written out, and so only gathers."""
    tokens, lengths = _documents(2 * n, device)
    field = Ragged(tokens, lengths).packed(2048)
    batches, verify = endless((torch.arange(len(field), device=device), field), n, True, 0)
    places = torch.randint(len(tokens), (2 * n, 1), device=device) + torch.arange(
        2048, device=device
    )
    places, index = places % len(tokens), torch.randperm(2 * n, device=device)[:n]

    def by_torch() -> tuple[Tensor, ...]:
        at = places[index]
        return tokens[at], at >= 0, at - at[:, :1]

    regions, instead = [places[:n].int()], "a gather by a table of every token's place"
    return Case(partial(next, batches), by_torch, regions, verify=verify, instead=instead)


def epoch_of_packs(n: int, device: torch.device) -> Case:
    """Batches have about 16,384 tokens, and come as a causal model takes them."""
    tokens, lengths = _documents(n, device)
    rows = list(tokens.long().split(lengths.tolist()))
    packs = Ragged(tokens, lengths).packed(2048)
    loader = DeviceDataLoader(packs, 8, True, transform=CausalLM(check_packs=False))

    def last(items: Any, collate: Callable[..., Any]) -> Any:
        size = 8 * 2048 * len(rows) // len(tokens)
        return deque(DataLoader(items, size, shuffle=True, collate_fn=collate), 1)[0]

    def joined(items: list[Tensor]) -> tuple[Tensor, ...]:
        ids, at = torch.cat(items), torch.cat([torch.arange(len(x), device=device) for x in items])
        return ids, at, ids.where(at > 0, -100)

    def by_transformers() -> Callable[[], Any]:
        from transformers import DataCollatorWithFlattening

        items = [{"input_ids": row.tolist()} for row in rows]
        return partial(last, items, DataCollatorWithFlattening())

    def verify(batch: Any) -> None:
        labels, learned = batch["labels"], batch["labels"] >= 0
        assert learned.any() and labels[learned].equal(batch["input_ids"][learned])
        assert not learned[batch["position_ids"] == 0].any()

    ours, rivals = lambda: deque(loader, 1)[0], {"DataCollatorWithFlattening": by_transformers}
    by_torch = partial(last, rows, joined)
    return Case(ours, by_torch, [tokens] * 2, rivals, verify, compiles=False, captures=False)


# A row starts anywhere, so its elements are loaded and stored one by one.
# fmt: off
WORKLOADS = [
    Workload("pad-tokens", "n rows of 400 to 500 i64", Sizes(2, 128, 32, 8192),
             partial(batch, False, torch.int64, (), _sentences), bits=(64, 64)),
    Workload("pad-features", "n rows of 400 to 500 steps of 80 f32", Sizes(2, 8, 8, 256),
             partial(batch, False, torch.float32, (80,), _sentences), bits=(32, 32)),
    Workload("pack-tokens", "n rows of 400 to 500 i32", Sizes(2, 128, 32, 8192),
             partial(batch, True, torch.int32, (), _sentences), launches=2, bits=(32, 32)),
    Workload("pack-one-huge", "a row of 4,000 n i32 among n of 0 to 3", Sizes(2, 32, 32, 2048),
             partial(batch, True, torch.int32, (), _one_huge), launches=2, bits=(32, 32)),
    Workload("pack-documents", "n packs of 2,048 i32, streamed", Sizes(2, 32, 8, 2048), packs,
             launches=2, bits=(32, 32)),
    Workload("ragged-epoch-packs", "an epoch of about n packs of 2,048, in batches of 8",
             Sizes(16, 16, 512, 2048), epoch_of_packs, launches=0),
    *(Workload(f"ragged-epoch-{size}", f"an epoch of n sentences, in padded batches of {size}",
               Sizes(64, 64, 4096, 32_768), partial(epoch, size), launches=0)
      for size in (32, 128)),
]
# fmt: on

"""A plain model of what an `Augment` can draw."""

from itertools import product

import torch
import torch.nn.functional as F


def outcomes(image, augment, finish=lambda x: x):
    """All that `augment` can make of a float (..., H, W) image, by its draw."""
    shift, side, (height, width) = augment.shift, augment.cutout, augment.crop or image.shape[-2:]
    mode = augment.padding.replace("zeros", "constant")
    padded = F.pad(image.flatten(0, -3), [shift] * 4, mode).unflatten(0, image.shape[:-2])
    corners = range(padded.shape[-2] - height + 1), range(padded.shape[-1] - width + 1)
    cuts = list(product(range(height - side + 1), range(width - side + 1))) if side else [(0, 0)]
    results = {}
    for top, left, flip, (y, x) in product(*corners, range(1 + augment.flip), cuts):
        window = padded[..., top : top + height, left : left + width]
        result = finish(window.flip(-1) if flip else window).clone()
        result[..., y : y + side, x : x + side] = 0
        results[top, left, flip, y, x] = result
    return results


def draws_of(batch, possible):
    """The draw that gave each sample, which must be one of the `possible` outcomes."""
    keys, results = list(possible), torch.stack(list(possible.values()))
    errors, best = torch.cdist(batch.flatten(1).double(), results.flatten(1).double(), 1).min(1)
    assert batch.shape[1:] == results.shape[1:] and errors.max() < 1e-4 * batch[0].numel()
    return [keys[i] for i in best.tolist()]

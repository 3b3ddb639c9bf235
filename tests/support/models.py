"""Slow models that are plainly right."""

import numpy as np
import torch

from tritonops import max_abs


def by_numpy(op, x, dims, keepdim=False):
    """NumPy agrees with torch on ties and NaN, and reduces every integer dtype."""
    values = (x.double() if x.is_floating_point() else x).cpu().numpy()
    dims = list(range(x.dim())) if dims is None else sorted(d % x.dim() for d in dims)
    kept = [d for d in range(x.dim()) if d not in dims]
    rows = values.transpose(kept + dims).reshape(*(x.shape[d] for d in kept), -1)
    if op is not max_abs:
        result = torch.tensor(getattr(rows, op.__name__)(-1))
    elif x.is_floating_point():
        result = torch.tensor(np.abs(rows).max(-1)).to(x.dtype)
    else:
        exact = np.abs(rows.astype(object)).max(-1, keepdims=True)
        result = torch.tensor(np.minimum(exact, 2**63 - 1).astype(np.int64)[..., 0])
    shape = [1 if d in dims else n for d, n in enumerate(x.shape)]
    return result.reshape(shape) if keepdim else result

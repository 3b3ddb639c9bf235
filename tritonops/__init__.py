"""Triton operators, layers and loaders that keep PyTorch training data on the GPU."""

from tritonops import data, nn
from tritonops._backend import backend, describe_backend
from tritonops._convert import Convert
from tritonops._interop import map_buffer
from tritonops.ops.argmax import argmax, argmin, batch_argmax
from tritonops.ops.concat import concat, stack
from tritonops.ops.copy import strided_copy, strided_copy_
from tritonops.ops.gather import gather_rows
from tritonops.ops.max_abs import max_abs
from tritonops.ops.scatter import scatter_rows_
from tritonops.ops.sequence import cache_insert_, sample_sequences_
from tritonops.ops.split import split

__version__ = "0.1.0"

cat = concat

__all__ = [
    "Convert",
    "argmax",
    "argmin",
    "backend",
    "batch_argmax",
    "cache_insert_",
    "cat",
    "concat",
    "data",
    "describe_backend",
    "gather_rows",
    "map_buffer",
    "max_abs",
    "nn",
    "sample_sequences_",
    "scatter_rows_",
    "split",
    "stack",
    "strided_copy",
    "strided_copy_",
]

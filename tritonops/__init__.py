"""Triton operators, layers and loaders that keep PyTorch training data on the GPU."""

from tritonops import data, nn
from tritonops._backend import backend, describe_backend
from tritonops._checkpoint import load, save
from tritonops._convert import Convert
from tritonops._fillers import fill_
from tritonops._interop import map_buffer
from tritonops._tensors import copy_from, on_device, resize_as_, resize_batch_, share_grad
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
    "copy_from",
    "data",
    "describe_backend",
    "fill_",
    "gather_rows",
    "load",
    "map_buffer",
    "max_abs",
    "nn",
    "on_device",
    "resize_as_",
    "resize_batch_",
    "sample_sequences_",
    "save",
    "scatter_rows_",
    "share_grad",
    "split",
    "stack",
    "strided_copy",
    "strided_copy_",
]

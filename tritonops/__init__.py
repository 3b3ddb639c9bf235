"""Triton operators, layers and loaders that keep PyTorch training data on the GPU."""

import sys as _sys

from tritonops import _released, data, losses, nn
from tritonops._checkpoint.file import load, save
from tritonops._core.augment import Augment
from tritonops._core.convert import Convert
from tritonops._core.pixels import Planes
from tritonops._ops import sharded as _sharded  # noqa: F401
from tritonops._ops.advantages.op import gae
from tritonops._ops.copy.concat import concat, stack
from tritonops._ops.copy.split import split
from tritonops._ops.copy.strided import strided_copy, strided_copy_
from tritonops._ops.label_cache.op import cache_insert_, sample_sequences_
from tritonops._ops.mining.op import mine_triplets
from tritonops._ops.quantize.op import dequantize, quantize, quantize_both
from tritonops._ops.read.gather import gather_rows
from tritonops._ops.read.ragged_ops import pack_rows, pad_rows
from tritonops._ops.reduce.argmax import argmax, argmin, batch_argmax
from tritonops._ops.reduce.foreach import foreach_max_abs
from tritonops._ops.reduce.max_abs import max_abs
from tritonops._ops.scatter.op import scatter_rows_
from tritonops._ops.search.metrics import retrieval_metrics
from tritonops._ops.search.nearest import nearest
from tritonops._ops.topk.op import topk
from tritonops._runtime.backend import backend, describe_backend
from tritonops._tensors.copying import copy_from, on_device
from tritonops._tensors.fillers import fill_
from tritonops._tensors.foreign import map_buffer
from tritonops._tensors.resizing import resize_as_, resize_batch_
from tritonops._tensors.shared_gradients import share_grad

__version__ = "0.4.0"

cat = concat

__all__ = [
    "Augment",
    "Convert",
    "Planes",
    "argmax",
    "argmin",
    "backend",
    "batch_argmax",
    "cache_insert_",
    "cat",
    "concat",
    "copy_from",
    "data",
    "dequantize",
    "describe_backend",
    "fill_",
    "foreach_max_abs",
    "gae",
    "gather_rows",
    "load",
    "losses",
    "map_buffer",
    "max_abs",
    "mine_triplets",
    "nearest",
    "nn",
    "on_device",
    "pack_rows",
    "pad_rows",
    "quantize",
    "quantize_both",
    "resize_as_",
    "resize_batch_",
    "retrieval_metrics",
    "sample_sequences_",
    "save",
    "scatter_rows_",
    "share_grad",
    "split",
    "stack",
    "strided_copy",
    "strided_copy_",
    "topk",
]

# Pickles then name each class as users do, wherever it is defined.
for _module in (_sys.modules[__name__], data, nn):
    for _member in map(vars(_module).get, _module.__all__):
        if isinstance(_member, type):
            _released.modules.allow_private_name(_member)
            _member.__module__ = _module.__name__

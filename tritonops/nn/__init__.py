"""Layers."""

from tritonops.nn._data_sequence import DataSequence, Sequences
from tritonops.nn._input_tensor import InputTensor

__all__ = ["DataSequence", "InputTensor", "Sequences"]

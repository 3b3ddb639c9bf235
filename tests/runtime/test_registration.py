"""Every operator, private ones too, is a well-formed `torch.library` operator."""

import mmap

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import simulator
import tritonops
from tests.support.calls import first_call, operator_names
from tritonops._core.host import as_tensor


def unreadable(tensor):
    memory = mmap.mmap(-1, 16 * tensor.untyped_storage().nbytes() + 16, prot=0)
    flat = as_tensor(np.frombuffer(memory, np.uint8), "memory").view(tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride())


@pytest.mark.wide
@pytest.mark.parametrize("name", operator_names())
def test_opcheck(backend, name):
    torch.library.opcheck(*first_call(name))


@pytest.mark.parametrize("name", operator_names())
def test_meta_tensors_give_the_real_shapes(name):
    op, args = first_call(name)
    results = op(*tree_map_only(torch.Tensor, lambda t: t.to("meta"), args)), op(*args)
    for meta, real in zip(*map(tree_leaves, results), strict=True):
        if real is not None:
            assert meta.is_meta and (meta.shape, meta.dtype) == (real.shape, real.dtype)


@pytest.mark.simulator
@pytest.mark.parametrize("name", operator_names())
def test_no_device_value_is_read_on_the_host(name, launches):
    """The tensors' memory is made unreadable, so a read would end the process."""
    op, args = first_call(name)
    with simulator.idle(), torch.no_grad():
        op(*tree_map_only(torch.Tensor, unreadable, args))
    assert launches


def test_each_public_operator_has_a_function():
    public = [name for name in operator_names() if not name.startswith("_")]
    assert len(public) == 17 and set(public) <= set(tritonops.__all__)

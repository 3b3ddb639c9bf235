"""Every operator, private ones too, is a well-formed `torch.library` operator."""

import mmap
import re

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import simulator
import tritonops
from tests.support import ROOT
from tests.support.calls import first_call
from tritonops._core.host import as_tensor
from tritonops._runtime.library import OPERATORS

NAMES = sorted(OPERATORS)
PUBLIC = [name for name in NAMES if not name.startswith("_")]


def unreadable(tensor):
    memory = mmap.mmap(-1, 16 * tensor.untyped_storage().nbytes() + 16, prot=0)
    flat = as_tensor(np.frombuffer(memory, np.uint8), "memory").view(tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride())


@pytest.mark.wide
@pytest.mark.parametrize("name", NAMES)
def test_opcheck(backend, name):
    torch.library.opcheck(*first_call(name))


@pytest.mark.parametrize("name", NAMES)
def test_meta_tensors_give_the_real_shapes(name):
    op, args = first_call(name)
    results = op(*tree_map_only(torch.Tensor, lambda t: t.to("meta"), args)), op(*args)
    for meta, real in zip(*map(tree_leaves, results), strict=True):
        if real is not None:
            assert meta.is_meta and (meta.shape, meta.dtype) == (real.shape, real.dtype)


@pytest.mark.simulator
@pytest.mark.parametrize("name", [name for name in NAMES if OPERATORS[name].plans])
def test_no_device_value_is_read_on_the_host(name, launches):
    """The tensors' memory is made unreadable, so a read would end the process.

    The operators that have torch multiply are captured in CUDA graphs by their own tests.
    """
    op, args = first_call(name)
    with simulator.idle(), torch.no_grad():
        op(*tree_map_only(torch.Tensor, unreadable, args))
    assert launches


@pytest.mark.wide
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", PUBLIC)
def test_kernels_agree_with_torch_in_narrow_floats(name, dtype, launches):
    op, args = first_call(name)

    def outcome(backend):
        def narrow(x):
            return x.detach().to(dtype if x.is_floating_point() else x.dtype, copy=True)

        given = tree_map_only(torch.Tensor, narrow, args)
        with tritonops.backend(backend):
            return [x for x in tree_leaves((op(*given), given)) if isinstance(x, torch.Tensor)]

    torch.testing.assert_close(outcome("triton"), outcome("reference"), equal_nan=True)
    assert launches


def test_each_operator_of_the_manual_is_a_function_and_an_op():
    section = (ROOT / "docs/operators.md").read_text().split("\n## ")[1]
    table = re.findall(r"^\| (`.*?) \|", section, re.M)
    listed = set(re.findall(r"`(\w+)[(`]", " ".join(table))) & set(tritonops.__all__)
    assert set(PUBLIC) <= listed
    assert not [name for name in listed if not hasattr(torch.ops.tritonops, name)]

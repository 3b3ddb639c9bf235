"""Imports tritonops without each private name that only buys speed, and runs every operator.

Each trial is a forked process. torch itself needs some of the names, so they come back after the
import, which is when tritonops looks them up.
"""

import os
import sys
import traceback
from pkgutil import resolve_name

import torch
import torch._dynamo
import torch._inductor.config
from triton.runtime.cache import triton_key


def trial(name):
    module, attribute = name.split(":")
    owner = resolve_name(module)
    if "cuda" in attribute and not torch.backends.cuda.is_built():
        setattr(owner, attribute, None)  # this build of torch may not have it
    value = vars(owner).pop(attribute)
    import tritonops

    setattr(owner, attribute, value)
    x = torch.randn(4, 8)
    for view in (x, x.T, x, x.double(), x.clone().requires_grad_()):
        assert tritonops.concat([view, view], 1).equal(torch.cat([view, view], 1))
        assert tritonops.argmax(view, 1).equal(view.argmax(1))
    tritonops.concat([view, view]).sum().backward()
    assert view.grad.eq(2).all()
    version = x._version
    assert tritonops.strided_copy_(x, view.grad).eq(2).all() and x._version > version
    with torch.profiler.profile() as profile:
        tritonops.argmax(x, 1)
    assert "tritonops::argmax" in [event.name for event in profile.events()]
    assert tritonops.nn.DataSequence()(x, torch.arange(4) % 2).data[0].equal(x)


triton_key()  # this and the imports above take seconds, which each trial would spend anew
for name in sys.argv[1:]:
    if not (child := os.fork()):
        try:
            trial(name)
            print("works without", name, flush=True)
        except BaseException:
            traceback.print_exc(file=sys.stdout)
        sys.stdout.flush()
        os._exit(0)
    os.waitpid(child, 0)

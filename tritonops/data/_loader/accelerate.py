"""Telling Accelerate which prepared loader is being read, so that an epoch's last batch steps."""

import sys
from typing import Any
from weakref import finalize


def join(iterator: Any) -> None:
    """Make `iterator` Accelerate's active loader, until it leaves or is dropped."""
    if state := _gradient_state():
        state.dataloader_references += [iterator]
        finalize(iterator, leave, None).atexit = False  # Accelerate's weak reference gives None


def leave(iterator: Any) -> None:
    if state := _gradient_state():
        others = [x for x in state.dataloader_references if x is not None and x is not iterator]
        state.dataloader_references = [None, *others]  # its list always starts so


def _gradient_state() -> Any:
    module = sys.modules.get("accelerate.state")
    return module and module.GradientState()

"""Finds the wrappers around a module, although the module holds no reference to them.

A compiled wrapper may never call the module inside it, so the wrapper's own calls have to be
intercepted.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.hooks import RemovableHandle

from pystate._common.wrappers import INNER_KEYS, wrapped_by, wrapper_classes

Report = Callable[[nn.Module, nn.Module], None]
"""A callback that gets a wrapper, and the module directly inside it."""


def report_existing_wrappers(report: Report) -> None:
    """Report every wrapper in the process.

    This walks the whole heap. An instance refers to its class, so one pass finds them all.
    """
    classes = _with_subclasses(wrapper_classes())
    for referrer in gc.get_referrers(*classes):
        is_built = type(referrer) in classes and "_modules" in vars(referrer)
        if is_built and (inner := wrapped_by(referrer)) is not None:
            report(referrer, inner)


def report_new_wrappers(report: Report) -> RemovableHandle:
    """Report each wrapper as it is built, until the returned handle is removed.

    Remove the handle before training begins: the hook runs whenever any module gets a child.
    """
    reference = weakref.WeakMethod(report)

    def on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if is_compiling() or child is None or name not in INNER_KEYS:
            return
        if isinstance(parent, wrapper_classes()) and (report := reference()) is not None:
            report(parent, child)

    return register_module_module_registration_hook(on_new_child)


def _with_subclasses(classes: Any) -> list[type]:
    return [cls for kind in classes for cls in (kind, *_with_subclasses(kind.__subclasses__()))]

"""The native part of the tape. It works on the objects of `pystate.monitor._tape`.

Each function's first argument is a `TensorRegistry`, whose `parts` has its tables and classes.
"""

from pystate.kernels._extension import native

torch_function = native.torch_function
"""A `TapeRecorder`'s `__torch_function__`. It calls `record` or `finish_call` if it needs help."""
new_entry = native.new_entry
"""`new_entry(registry, function, args, kwargs)` makes an entry for a call at the current line."""
add_result = native.add_result
"""`add_result(registry, value, entry, path)` notes that `entry` has returned `value`."""
link = native.link
"""`link(registry, value, stand_in, on_release)` gives a value a stand-in while it lives."""
stand_in_of = native.stand_in_of
"""Returns a value's stand-in, or None if it has none, or that was dropped or is out of date."""
keep_known = native.keep_known
"""`keep_known(registry, value, sources)` does the same, and appends what the value depends on."""
slot_releaser = native.slot_releaser
"""Returns the weak references' callback that removes a dead value's slot from the given dict."""

"""Runs two models on one batch, for `compare`.

The reference runs first, and the inputs and outputs of its modules are recorded. The candidate then
runs *patched*: at each module's boundary its tensors are measured against the recorded ones, and
overwritten with them. A call's *own code* is what it runs outside the hooked modules that it calls.
An error belongs to the call whose own code made it, which is called its *owner*.
"""

"""Every private part of torch that pystate uses, with the reason for each.

Write `torch_internals.name` at the place of use. The name is looked up on first use and then
cached, so a torch that lacks one breaks only the features that need it. A feature calls `require`
when it starts, so that it never fails halfway through a user's run.
"""

import pkgutil
from typing import Any, NamedTuple

import torch

WATCH = "watch"
TAPE = "the tape (`pystate run` and `watch(tape=True)`)"
RECORD = "debugger.record"
COMPARE = "compare"
PLANNER = "parallel.plan"
TRAINER = "the trainer"
RANKS = "running on several ranks"
NCCL = "explaining a hang under NCCL"
UNWRAPPING = "reading a tensor subclass, or a tensor under a mode or a transform"

_TRACERS = (WATCH, RECORD, COMPARE)
_SCANNERS = (UNWRAPPING, *_TRACERS)
_INTERCEPTORS = (WATCH, COMPARE)


class Internal(NamedTuple):
    path: str
    """The module, a colon, and the attribute."""
    features: tuple[str, ...]


def _group(prefix: str, features: tuple[str, ...], **names: str) -> dict[str, Internal]:
    return {ours: Internal(prefix + theirs, features) for ours, theirs in names.items()}


INTERNALS: dict[str, Internal] = {
    # A dispatch mode is the only way to see each aten operation, in forward and in backward.
    **_group(
        "torch.utils._python_dispatch:",
        _TRACERS,
        TorchDispatchMode="TorchDispatchMode",
        dispatch_modes="_get_current_dispatch_mode_stack",
    ),
    # These tell backward from forward, and which forward operation a backward node belongs to.
    **_group(
        "torch._C:",
        _TRACERS,
        current_autograd_node="_current_autograd_node",
        current_graph_task_id="_current_graph_task_id",
    ),
    **_group("torch._C:", (WATCH, COMPARE), next_autograd_sequence_nr="_autograd._get_sequence_nr"),
    # Every kind of backward passes through this function, so a replay finds its losses there.
    **_group("torch.autograd:", (WATCH,), engine_run_backward="_engine_run_backward"),
    # Through the store, ranks tell each other things without a collective.
    **_group("torch.distributed.distributed_c10d:", (RANKS,), default_store="_get_default_store"),
    # The flight recorder shows which collective a rank waits in, and of which ranks.
    **_group(
        "torch._C._distributed_c10d:",
        (RANKS,),
        dump_trace="_dump_fr_trace",
        dump_trace_json="_dump_fr_trace_json",
    ),
    **_group(
        "torch._C._distributed_c10d:",
        (NCCL,),
        dump_nccl="_dump_nccl_trace",
        dump_nccl_json="_dump_nccl_trace_json",
    ),
    **_group("torch.distributed.distributed_c10d:", (RANKS,), process_groups="_world"),
    # No public class stands for all convolutions, or for all losses.
    **_group("torch.nn.modules:", _INTERCEPTORS, ConvNd="conv._ConvNd"),
    **_group("torch.nn.modules:", (TRAINER,), Loss="loss._Loss"),
    # The planner sees which parts of a model are checkpointed.
    **_group("torch.utils.checkpoint:", (PLANNER,), CheckpointFrame="_CheckpointFrame"),
    # One call tells that no device has autocast on.
    **_group("torch._C:", _INTERCEPTORS, is_any_autocast_enabled="_is_any_autocast_enabled"),
    # It runs a callback at the end of a backward, before the user's code clips the gradients.
    **_group("torch.autograd:", (WATCH,), autograd_engine="Variable._execution_engine"),
    # An operation's arguments are taken apart just as the dispatcher does it.
    **_group(
        "torch.utils._pytree:",
        (WATCH,),
        tree_flatten="tree_flatten",
        tree_unflatten="tree_unflatten",
    ),
    **_group("torch.utils._pytree:", (COMPARE,), tree_map="tree_map"),
    # These hide pystate's own operations from the user's modes, subclasses and transforms.
    **_group(
        "torch._C:",
        _SCANNERS,
        DisableTorchFunction="DisableTorchFunction",
        DisableTorchFunctionSubclass="DisableTorchFunctionSubclass",
        DisableFuncTorch="_DisableFuncTorch",
    ),
    **_group(
        "torch.utils._python_dispatch:", _SCANNERS, disable_dispatch_modes="_disable_current_modes"
    ),
    # These tell cheaply whether there is a mode or a transform to hide from.
    **_group(
        "torch._C:",
        _SCANNERS,
        is_function_mode_enabled="_is_torch_function_mode_enabled",
        count_dispatch_modes="_len_torch_dispatch_stack",
        are_transforms_active="_are_functorch_transforms_active",
    ),
    **_group(
        "torch._ops:", _SCANNERS, count_pre_dispatch_modes="_len_torch_dispatch_stack_pre_dispatch"
    ),
    # A call under make_fx or a fake mode holds no real values, so it must not count as a step.
    **_group(
        "torch._C:",
        (WATCH,),
        get_dispatch_mode="_get_dispatch_mode",
        is_jit_tracing="_is_tracing",
        PROXY_MODE="_TorchDispatchModeKey.PROXY",
        FAKE_MODE="_TorchDispatchModeKey.FAKE",
    ),
    # The values of a tensor under vmap, grad or functionalize lie in an inner tensor.
    **_group(
        "torch._C:_functorch.",
        _SCANNERS,
        is_batched="is_batchedtensor",
        is_legacy_batched="is_legacy_batchedtensor",
        is_functorch_wrapped="is_functorch_wrapped_tensor",
        functorch_unwrapped="get_unwrapped",
    ),
    **_group(
        "torch:",
        _SCANNERS,
        is_functional="_is_functional_tensor",
        sync_functional="_sync",
        from_functional="_from_functional_tensor",
    ),
    # A fake tensor claims a real device but has no values. The planner traces with such tensors.
    **_group("torch._subclasses:", (PLANNER, *_SCANNERS), FakeTensor="FakeTensor"),
    **_group("torch._subclasses:", (PLANNER,), FakeTensorMode="FakeTensorMode"),
    # Without pystate's kernels, it takes the norms of all gradients in a few launches.
    **_group("torch:", (WATCH,), foreach_norm="_foreach_norm"),
    # A GPU's incident is replayed on a CPU under CUDA's rules for autocast.
    **_group("torch.library:", (WATCH,), scoped_library="_scoped_library"),
    **_group("torch._C:", (WATCH,), has_kernel="_dispatch_has_kernel_for_dispatch_key"),
    # This softmax gives zeros for a row that is fully masked, as fused attention does.
    **_group("torch:", (PLANNER,), safe_softmax="ops.aten._safe_softmax"),
    # These keep torch.compile out of a function. `torch.compiler.disable` would import the
    # compiler, which takes seconds, and would add a wrapper to every call.
    **_group(
        "torch._C._dynamo.eval_frame:",
        _INTERCEPTORS,
        set_code_exec_strategy="set_code_exec_strategy",
        FrameExecStrategy="_FrameExecStrategy",
        SKIP_FRAME="_FrameAction.SKIP",
        DEFAULT_FRAME="_FrameAction.DEFAULT",
    ),
    **_group("torch:", (WATCH,), disable_dynamo="_disable_dynamo"),
    # It tells whether a compiled function is calling the model.
    **_group(
        "torch._C._dynamo.eval_frame:", (WATCH,), get_eval_frame_callback="get_eval_frame_callback"
    ),
    # An interceptor recognises the frame of `Module.__call__`, and TorchScript must ignore it.
    **_group("torch.nn:", _INTERCEPTORS, module_call_code="Module._wrapped_call_impl.__code__"),
    **_group("torch.jit._recursive:", _INTERCEPTORS, unscripted_attributes="ignored_attributes"),
    # The tape is a function mode that outlives the user's own, so it must reorder their stack.
    **_group("torch.overrides:", (TAPE,), function_modes="_get_current_function_mode_stack"),
    **_group(
        "torch._C:",
        (TAPE,),
        count_function_modes="_len_torch_function_stack",
        function_mode_at="_get_function_stack_at",
        pop_function_mode="_pop_torch_function_stack",
        push_function_mode="_push_on_torch_function_stack",
    ),
    **_group("torch.utils._device:", (TAPE,), DeviceContext="DeviceContext"),
    # The tape pauses inside custom Functions, data loading and gradient clipping.
    **_group("torch.autograd.function:", (TAPE,), SingleLevelFunction="_SingleLevelFunction"),
    **_group("torch.utils.data.dataloader:", (TAPE,), DataLoaderIterator="_BaseDataLoaderIter"),
    **_group(
        "torch.nn.utils.clip_grad:",
        (TAPE,),
        get_total_norm="_get_total_norm",
        clip_grads_with_norm="_clip_grads_with_norm_",
    ),
    # A saved tape names each operation by the namespace that holds it.
    **_group(
        "torch._C:",
        (WATCH,),
        native_functions="_VariableFunctions",
        native_nn_functions="_nn",
        TensorBase="TensorBase",
    ),
    # The tape pauses inside compiled functions too, and compare lifts the limit on recompiling.
    # Both import the compiler, so `require` leaves them until they are needed.
    **_group("torch._dynamo.eval_frame:", (TAPE,), DynamoContext="_TorchDynamoContext"),
    **_group("torch._dynamo:", (COMPARE,), dynamo_config="config"),
}

# These private attributes are read from torch's objects where they are needed, often in a hot loop.
# The tests check each against the installed torch.
ATTRIBUTES: dict[str, str] = {
    # They show aliasing and in-place writes, and the parts of sparse and zero tensors.
    "torch:Tensor": "_base _version _values _indices _nnz _is_zerotensor "
    # A gradient hook is added without the cost of a handle, and DeepSpeed's are found.
    "_backward_hooks _post_accumulate_grad_hooks",
    # The public iterators are too slow for every step, and `_compiled_call_impl` intercepts a call
    # without a hook. Hooks are copied or removed with the module that has them.
    "torch.nn:Module": "_modules _parameters _buffers _non_persistent_buffers_set _call_impl "
    "_compiled_call_impl _forward_hooks _forward_pre_hooks _forward_hooks_with_kwargs "
    "_forward_hooks_always_called",
    # The schema says which arguments an operation writes to.
    "torch._ops:OpOverload": "_schema _overloadname",
    "torch._ops:OpOverloadPacket": "_overload_names",
    "torch._dynamo.eval_frame:OptimizedModule": "_orig_mod",
    # watch checks that no other hook runs between its own and the update.
    "torch.optim:Optimizer": "_optimizer_step_pre_hooks _optimizer_step_post_hooks",
    # The trainer looks inside chained schedules, and excuses a step that the scaler has skipped.
    "torch.optim.lr_scheduler:SequentialLR": "_schedulers _opt_called",
    # `get_scale()` would wait for the GPU, and raising skips the scaler's own cleanup.
    "torch.amp:GradScaler": "_scale _per_optimizer_states",
    # A resumed epoch skips indices without loading their samples.
    "torch.utils.data.dataloader:DataLoader": "_sampler_iter "
    # Its iterator shows what it loads, and in which order.
    "_next_index _index_sampler _dataset _num_workers "
    # These show which worker it waits for.
    "_next_data _task_info _rcvd_idx _workers",
    # It counts a scheduler's steps, even if they are all given one epoch.
    "torch.optim.lr_scheduler:LRScheduler": "_step_count",
    # A loss's nodes show its operands' shapes and its saved arguments.
    "torch._C:_functions.NllLossBackward0": "_input_metadata _raw_saved_target _saved_target "
    "_saved_self _saved_ignore_index _saved_reduction",
    # They show a rank's shard and its layout, without an autograd node.
    "torch.distributed.tensor:DTensor": "_local_tensor _spec",
    # watch finds the wrapper and its ranks, and the trainer takes its own wrapper off again.
    "torch.nn.parallel:DistributedDataParallel": "_active_ddp_module _comm_hooks _sync_buffers "
    "_remove_autograd_hooks _module_parameters",
    # The count of a group's collectives names a point of the program, the same on all ranks.
    "torch.distributed:ProcessGroup": "_get_sequence_number_for_group "
    # A hang must be reported before its timeout.
    "_get_backend",
    "torch.distributed.distributed_c10d:Backend": "_timeout",
    # A node takes a tensor's hooks, and its number tells which call has made it.
    "torch.autograd.function:BackwardCFunction": "_register_hook_dict _sequence_nr",
    # A rank that has joined must still answer the other ranks' polls.
    "torch.distributed.algorithms.join:Join": "_get_num_nonjoined_procs _joinables _join_config",
    "torch.distributed.optim:ZeroRedundancyOptimizer": "_overlap_with_ddp",
    # FSDP1 has no public map from its flat parameter to the original ones.
    "torch.distributed.fsdp:FullyShardedDataParallel": "_flat_param _handle _fsdp_wrapped_module "
    # These three show whether a backward pass reduces the gradients, so that the ranks meet in it.
    "_sync_gradients",
    "torch.distributed.fsdp._fully_shard._fully_shard:FSDPModule": "_get_fsdp_state",
    "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState": "_fsdp_param_group",
    "torch.distributed.fsdp._init_utils:_init_process_group_state": "_inter_node_pg",
    "torch.distributed.fsdp._flat_param:FlatParameter": "_params _param_infos _shapes",
}


class MissingTorchInternal(ImportError):
    """The installed torch lacks a private name that a feature needs."""


def require(feature: str) -> None:
    """Raise now if the installed torch lacks something that the feature will need."""
    for name, internal in INTERNALS.items():
        if feature in internal.features and not internal.path.startswith("torch._dynamo"):
            _resolve(name)


def get(name: str, default: Any) -> Any:
    """For a base class or a decorator, which is needed at import. `require` reports its absence."""
    try:
        return _resolve(name)
    except MissingTorchInternal:
        return default


def _resolve(name: str) -> Any:
    if name not in globals():
        path, features = INTERNALS[name]
        try:
            globals()[name] = pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            raise MissingTorchInternal(
                f"torch {torch.__version__} has no {path.replace(':', '.')}, which pystate needs "
                f"for: {'; '.join(features)}. Its other features do not use it. Update pystate, or "
                "install a version of torch that docs/architecture.md lists as tested."
            ) from error
    return globals()[name]


def __getattr__(name: str) -> Any:
    if name not in INTERNALS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _resolve(name)

"""The hooks with which a ZeRO-3 engine gathers and releases weights around each module."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from deepspeed.runtime.zero import parameter_offload, partitioned_param_coordinator
from torch.compiler import is_compiling

from zeroscope.capture.adapters.deepspeed.parameters import Parameters
from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.uses.subclass import set_class
from zeroscope.patching.patches import Function
from zeroscope.trace.catalog import NO_MODULE
from zeroscope.trace.events import Call, Cause, Kind, OrderDropped, Purpose, State


class Hooks:
    def __init__(self, context: Context, parameters: Parameters) -> None:
        self._context = context
        self._fast_path = parameters.fast_path
        self._module: Any = None
        parameters.is_wanted = self._is_wanted
        offload, wrap = parameter_offload.DeepSpeedZeRoOffload, context.patches.wrap_unguarded
        wrap(offload, "pre_sub_module_forward_function", lambda hook: self._hook(hook, Cause.FORWARD, None))
        wrap(offload, "post_sub_module_forward_function", lambda hook: self._hook(hook, Cause.FORWARD, None))
        wrap(offload, "pre_sub_module_backward_function", lambda hook: self._hook(hook, Cause.BACKWARD, Kind.ENTER))
        wrap(offload, "post_sub_module_backward_function", lambda hook: self._hook(hook, Cause.BACKWARD, Kind.EXIT))
        leftovers = "which weights are released at the end of backward"
        context.wrap_if_there(offload, "release_backward_leftovers", context.caused_by(Cause.BACKWARD), leftovers)
        coordinator = partitioned_param_coordinator.PartitionedParameterCoordinator
        context.patches.wrap(coordinator, "reset_step", self._checking_order)
        context.wrap_if_there(
            coordinator, "_invalidate_trace", self._dropping_order, "when DeepSpeed drops its prefetch order"
        )
        wrap(parameter_offload.ZeROOrderedDict, "__getitem__", self._fetching)
        hooks = [f"{when}_sub_module_{way}_function" for when in ("pre", "post") for way in ("forward", "backward")]
        context.light.lifts(offload, *hooks, "release_backward_leftovers")
        context.light.lifts(coordinator, "reset_step", "_invalidate_trace")
        context.light.lifts(parameter_offload.ZeROOrderedDict, "__getitem__")

    def _hook(self, original: Function, cause: Cause, kind: Any) -> Function:
        context, local, nodes = self._context, self._context.local, self._context.models.nodes.by_id
        write, backward = context.recorder.write, context.recorder.number(Call(backward=True))
        fast_path, watched, hold_back = self._fast_path, self._fast_path.watched, context.boundary.hold_back
        enters, leaves = kind is Kind.ENTER, kind is Kind.EXIT

        def hook(offload: Any, module: Any) -> None:
            node, own = nodes.get(id(module)), local.__dict__  # quicker than the attributes of a thread-local
            number = NO_MODULE if node is None else node.id
            try:
                if enters and number != NO_MODULE:
                    write(kind, number, backward, context.backward_stack)
            except Exception as error:
                if not hold_back(error):
                    raise
            outer = own["cause"], own["cause_module"], own["fast_path"]
            plain: list[Any] = []
            own["cause"], own["cause_module"], own["fast_path"], self._module = cause, number, plain, module
            try:
                with fast_path.silence():
                    original(offload, module)
            finally:
                own["cause"], own["cause_module"], own["fast_path"] = outer
                self._module = None
                own["carrying"].clear()
                for tensor in plain:
                    set_class(tensor, watched[type(tensor)])
            try:
                if leaves and number != NO_MODULE:
                    write(kind, number, backward, context.backward_stack)
            except Exception as error:
                if not hold_back(error):
                    raise

        return hook

    def _is_wanted(self, weight: Weight) -> bool:
        if self._context.local.cause_module in weight.owners or self._module is None:
            return True
        tensor, module = weight.tensor, self._module
        return id(tensor) in vars(module).get("_external_params", ()) or vars(tensor).get("ds_z3_leaf_module") is module

    def _checking_order(self, original: Function) -> Function:
        local = self._context.local

        def reset_step(coordinator: Any) -> None:
            local.purpose, outer, local.cause = Purpose.ORDER_CHECK, local.cause, Cause.FORWARD
            try:
                original(coordinator)
            finally:
                local.purpose, local.cause = Purpose.UNKNOWN, outer

        return reset_step

    def _dropping_order(self, original: Function) -> Function:
        context = self._context

        def invalidate(coordinator: Any) -> None:
            context.recorder.fact(OrderDropped(context.local.cause_module), context.stacks.take())
            original(coordinator)

        return invalidate

    def _fetching(self, original: Function) -> Function:
        """`module.weight`, which gathers the weight while the engine's forward runs."""
        context, local, weights = self._context, self._context.local, self._context.models.weights.by_id
        look_up, gathered = OrderedDict.__getitem__, State.GATHERED

        fetch = context.patches.wrapper(original, context.caused_by(Cause.EXTERNAL))

        def get(table: Any, name: str) -> Any:
            tensor = look_up(table, name)
            if is_compiling():
                return original(table, name)
            weight = weights.get(id(tensor))
            if local.inspecting:
                return tensor
            if weight is None or weight.engine is None or weight.engine.forward < 0:
                return original(table, name)
            if weight.state is gathered:
                original(table, name)
            else:
                fetch(table, name)
            layout: Any = weight.layout
            layout.fetched_in = weight.engine.forward
            return tensor

        return get

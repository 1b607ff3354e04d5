"""The hooks with which a ZeRO-3 engine gathers and releases weights around each module."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from deepspeed.runtime.zero import parameter_offload, partitioned_param_coordinator
from torch.compiler import is_compiling

from zeroscope.capture.patches import Function
from zeroscope.capture.probe import Probe
from zeroscope.capture.weight import Weight
from zeroscope.capture.zero.parameters import Parameters
from zeroscope.trace.catalog import NO_MODULE
from zeroscope.trace.events import Call, Cause, Kind, State


class Hooks:
    def __init__(self, probe: Probe, parameters: Parameters) -> None:
        self._probe = probe
        self._backstage = parameters.backstage
        self._module: Any = None
        parameters.is_wanted = self._is_wanted
        offload, wrap = parameter_offload.DeepSpeedZeRoOffload, probe.patches.wrap
        wrap(offload, "pre_sub_module_forward_function", lambda hook: self._hook(hook, Cause.FORWARD, None))
        wrap(offload, "post_sub_module_forward_function", lambda hook: self._hook(hook, Cause.FORWARD, None))
        wrap(offload, "pre_sub_module_backward_function", lambda hook: self._hook(hook, Cause.BACKWARD, Kind.ENTER))
        wrap(offload, "post_sub_module_backward_function", lambda hook: self._hook(hook, Cause.BACKWARD, Kind.EXIT))
        wrap(offload, "release_backward_leftovers", probe.caused_by(Cause.BACKWARD), optional=True)
        wrap(partitioned_param_coordinator.PartitionedParameterCoordinator, "reset_step", self._checking_order)
        wrap(parameter_offload.ZeROOrderedDict, "__getitem__", self._fetching)

    def _hook(self, original: Function, cause: Cause, kind: Kind | None) -> Function:
        probe, local, nodes = self._probe, self._probe.local, self._probe.models.nodes.by_id
        write, backward = probe.journal.write, probe.journal.number(Call(backward=True))
        enter, leave, backstage = Kind.ENTER, Kind.EXIT, self._backstage

        def hook(offload: Any, module: Any) -> None:
            node, own = nodes.get(id(module)), local.__dict__  # quicker than the attributes of a thread-local
            number = NO_MODULE if node is None else node.id
            outer = own["cause"], own["cause_module"], own["backstage"]
            plain: list[Any] = []
            own["cause"], own["cause_module"], own["backstage"] = cause, number, plain
            self._module = module
            if kind is enter and number != NO_MODULE:
                write(enter, number, backward, probe.backward_stack)
            try:
                with backstage.silence():
                    original(offload, module)
            finally:
                own["cause"], own["cause_module"], own["backstage"] = outer
                self._module = None
                own["carrying"].clear()
                if plain:
                    backstage.restore(plain)
            if kind is leave and number != NO_MODULE:
                write(leave, number, backward, probe.backward_stack)

        return hook

    def _is_wanted(self, weight: Weight) -> bool:
        if self._probe.local.cause_module in weight.owners or self._module is None:
            return True
        tensor, module = weight.tensor, self._module
        return id(tensor) in vars(module).get("_external_params", ()) or vars(tensor).get("ds_z3_leaf_module") is module

    def _checking_order(self, original: Function) -> Function:
        local = self._probe.local

        def reset_step(coordinator: Any) -> None:
            local.purpose, outer, local.cause = "order check", local.cause, Cause.FORWARD
            try:
                original(coordinator)
            finally:
                local.purpose, local.cause = "", outer

        return reset_step

    def _fetching(self, original: Function) -> Function:
        """`module.weight`, which gathers the weight while the engine's forward runs."""
        probe, local, weights = self._probe, self._probe.local, self._probe.models.weights.by_id
        look_up, gathered = OrderedDict.__getitem__, State.GATHERED

        def get(table: Any, name: str) -> Any:
            tensor = look_up(table, name)
            if is_compiling():
                return original(table, name)
            weight = weights.get(id(tensor))
            if local.looking:
                return tensor
            if weight is None or weight.engine is None or weight.engine.forward < 0:
                return original(table, name)
            if weight.state is gathered:
                original(table, name)
            else:
                with probe.because(Cause.EXTERNAL):
                    original(table, name)
            weight.fetched_in = weight.engine.forward
            return tensor

        return get

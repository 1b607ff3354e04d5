"""A generator for the host beside the GPU's.

Torch and the libraries compute on the CPU, so its generator is the GPU's: dropout draws from it, and checkpointing
restores it. It serves the host too, until the program gives the GPU a seed or a state of its own.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.origins import is_users
from zeroscope.patching.patches import Function
from zeroscope.simulate.cuda.state import Emulation

declare_role(__name__, CallerRole.DISPATCH)

_IN_PLACE = "uniform_ normal_ random_ bernoulli_ exponential_ cauchy_ geometric_ log_normal_"
_DEFAULT = torch.default_generator
_Generator = torch.Generator


class Generators:
    def __init__(self, emulation: Emulation, fills_on_host: Callable[[Any], bool]) -> None:
        self._emulation, self._fills_on_host = emulation, fills_on_host
        self.host: Any = None
        """None while one generator serves both devices."""
        self._started = self._patched = False
        self._waiting: list[Callable[[], object]] = []
        self._host_states: Any = WeakIdKeyDictionary()
        """For each state that a library took, the host's at that moment."""

    def start(self) -> None:
        """Something is about to be put on the GPU. Until then, every draw was the host's."""
        self._started = True
        while self._waiting:
            self.change_gpus(self._waiting.pop(0))

    def change_gpus(self, change: Callable[[], object]) -> None:
        """`change` acts on torch's default generator, and is meant for the GPU's alone."""
        if not self._started:
            self._waiting.append(change)
            return
        host = _DEFAULT.get_state() if self.host is None else self.host.get_state()
        change()
        self._set_host(host)

    def seed_gpu(self, seed: int) -> None:
        if self.host is None and torch.equal(_Generator().manual_seed(seed).get_state(), _DEFAULT.get_state()):
            self._waiting.clear()  # both were given this seed
        else:
            self.change_gpus(lambda: _DEFAULT.manual_seed(seed))

    def join(self) -> None:
        """Both devices are about to get one seed."""
        self._waiting.clear()
        self.host = None

    def _set_host(self, state: Any) -> None:
        if state is None or torch.equal(state, _DEFAULT.get_state()):
            self.host = None
            return
        self.host = _Generator().set_state(state)
        if not self._patched:
            self._patched = True
            self._emulation.tell("generators")
            for name in _IN_PLACE.split():
                self._emulation.patches.wrap(torch.Tensor, name, self._filling)

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """A block whose draws are the host's."""
        host, gpus = self.host, _DEFAULT.get_state()
        _DEFAULT.set_state(host.get_state())
        self.host = None
        try:
            yield
        finally:
            self.host = host.set_state(_DEFAULT.get_state())
            _DEFAULT.set_state(gpus)

    def _filling(self, original: Function) -> Function:
        def fill(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self.host is None or not self._fills_on_host(tensor):
                return original(tensor, *args, **kwargs)
            with self.on_host():
                return original(tensor, *args, **kwargs)

        return fill

    def arm(self) -> None:
        """To the program, `torch.get_rng_state` is about the host. A library means all that it may have to replay."""

        def getting(original: Function) -> Function:
            def get_rng_state() -> Any:
                if torch.compiler.is_compiling():
                    return original()
                host = None if self.host is None else self.host.get_state()
                if is_users(sys._getframe(1).f_code.co_filename):
                    return original() if host is None else host
                self._host_states[state := original()] = host
                return state

            return get_rng_state

        def setting(original: Function) -> Function:
            def set_rng_state(new_state: Any) -> None:
                if torch.compiler.is_compiling() or not self._patched:
                    original(new_state)
                elif self.host is not None and is_users(sys._getframe(1).f_code.co_filename):
                    self._set_host(new_state)
                else:
                    original(new_state)
                    if new_state in self._host_states:
                        self._set_host(self._host_states[new_state])

            return set_rng_state

        def of_host(original: Function) -> Function:
            return lambda: original() if self.host is None else self.host.initial_seed()

        for name, make in (("get_rng_state", getting), ("set_rng_state", setting), ("initial_seed", of_host)):
            for owner in (torch, torch.random):
                self._emulation.patches.wrap(owner, name, make)

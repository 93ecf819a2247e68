"""Saves, restores and replays the states of the global random number generators."""

import random
from typing import Any

import numpy as np
import torch

from secant.state import Stateful, declare_fields
from secant.torch_internals import tree_map_only

# The state of each generator, by name, in types that compare by value and that a checkpoint can store.
RngStates = dict[str, Any]


class RandomReplay(Stateful):
    """Gives each call of the closure within a step the same random numbers.

    Reading NumPy's and Python's generators is slow, so they are tracked only if the step begins by evaluating the
    accepted point, and for as long as the closure is random. Every step on a random closure begins that way.
    """

    checkpoint_fields = declare_fields(random="is_random")

    def __init__(self, device: torch.device) -> None:
        self.is_random = False  # whether the last call drew random numbers, on any rank
        self._device = device
        self._states: RngStates = {}

    def begin_step(self) -> None:
        self._states = {}

    def begin_call(self, is_accepted_point: bool) -> None:
        self._states = self._states or get_rng_states(self._device, self.is_random or is_accepted_point)
        if self.is_random or self._device.type == "cuda":  # cuDNN's RNN dropout reseeds only after a state is set
            set_rng_states(self._device, self._states)

    def end_call(self) -> None:
        self.is_random = get_rng_states(self._device, "numpy" in self._states) != self._states
        if not self.is_random:
            self._states = {name: state for name, state in self._states.items() if name in ("cpu", "device")}


def get_rng_states(device: torch.device, include_numpy_and_python: bool = True) -> RngStates:
    states: RngStates = {"cpu": convert_to_bytes(torch.get_rng_state())}
    if device.type != "cpu":
        states["device"] = convert_to_bytes(torch.get_device_module(device).get_rng_state(device))
    if include_numpy_and_python:
        numpy_state = tree_map_only(np.ndarray, np.ndarray.tolist, np.random.get_state(legacy=False))
        states |= {"numpy": numpy_state, "python": random.getstate()}
    return states


def set_rng_states(device: torch.device, states: RngStates) -> None:
    torch.set_rng_state(convert_to_tensor(states["cpu"]))
    if device.type != "cpu" and "device" in states:
        torch.get_device_module(device).set_rng_state(convert_to_tensor(states["device"]), device)
    if "numpy" in states:
        np.random.set_state(states["numpy"])
        random.setstate(states["python"])


def convert_to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def convert_to_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)

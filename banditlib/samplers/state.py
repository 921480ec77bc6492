"""Saving state as tensors and plain values, which a default `torch.load` accepts."""

from typing import Any, ClassVar

import numpy as np
import torch

from banditlib.errors import InputError
from banditlib.samplers.migration import migrate_state

FORMAT = 3
Schema = tuple[str, ...] | dict[str, str]  # attribute names, or stored keys with their attribute names


class Stateful:
    """Saves the attributes in each base class's `saved`: arrays, plain values, or stateful objects."""

    saved: ClassVar[Schema] = ()

    def state_dict(self) -> dict[str, Any]:
        values = {key: getattr(self, name) for key, name in sorted(self._get_schema().items())}
        return {key: v.state_dict() if hasattr(v, "state_dict") else v for key, v in values.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        schema = self._get_schema()
        for key, value in state.items():
            name = schema.get(key, key)
            if hasattr(getattr(self, name), "load_state_dict"):
                getattr(self, name).load_state_dict(value)
            else:
                setattr(self, name, value)

    def _get_schema(self) -> dict[str, str]:
        schema: dict[str, str] = {}
        for cls in type(self).__mro__:
            saved = vars(cls).get("saved", ())
            schema |= saved if isinstance(saved, dict) else {name: name for name in saved}
        return schema


def pack_state(description: str, state: dict[str, Any]) -> dict[str, Any]:
    """A copy of a sampler's state, with the format and the sampler's description."""
    return to_tensors({"format": FORMAT, "sampler": description, "state": state})


def unpack_state(description: str, packed: Any) -> dict[str, Any]:
    """The state in the current format, if it belongs to a sampler with this description."""
    if not isinstance(packed, dict) or not {"format", "sampler", "state"} <= packed.keys():
        raise InputError("state is not the result of a sampler's state_dict()")
    if packed["format"] not in range(1, FORMAT + 1):
        raise InputError(f"this state has format {packed['format']}, not {FORMAT}; upgrade banditlib")
    if packed["sampler"] != description:
        raise InputError(f"this state belongs to {packed['sampler']}, not to {description}")
    return migrate_state(to_arrays(packed["state"]), packed["format"])


def to_tensors(state: Any) -> Any:
    """A copy of nested state with tensors for arrays."""
    if isinstance(state, np.ndarray):
        return torch.tensor(state)
    return state.item() if isinstance(state, np.generic) else _map(to_tensors, state)


def to_arrays(state: Any) -> Any:
    """A copy of nested state with arrays for tensors."""
    return state.cpu().numpy().copy() if isinstance(state, torch.Tensor) else _map(to_arrays, state)


def _map(function: Any, state: Any) -> Any:
    if isinstance(state, dict):
        return {name: function(value) for name, value in state.items()}
    return [function(value) for value in state] if isinstance(state, list | tuple) else state

"""Runs the trunk of one of skrl's shared models once for both heads, and never a stale one."""

from typing import Any

from fastrnn.skrl._compat.hooks import Inputs

_TRUNK = "trunk"


def for_both_heads(policy: object, value: object) -> Inputs:
    """A further input for a call of the policy and then one of the value, on the same data."""
    return {_TRUNK: []} if policy is value and isinstance(policy, SharedTrunk) else {}


class SharedTrunk:
    """skrl gives the value the policy's last trunk, whatever came of its inputs and weights since.

    Here the trunk goes from one call to the other in the inputs, and the model keeps nothing.
    """

    def compute(self, inputs: Inputs, role: str = "") -> tuple[Any, ...]:
        kept = inputs.get(_TRUNK, [])
        features, states = kept.pop() if kept and role != "policy" else (None, {})
        self._shared_output = features  # skrl's
        *results, outputs = super().compute(inputs, role)  # type: ignore[misc]
        if role == "policy" and self._shared_output is not None:
            kept.append((self._shared_output, {"rnn": outputs["rnn"]} if "rnn" in outputs else {}))
        self._shared_output = None
        return *results, outputs | states

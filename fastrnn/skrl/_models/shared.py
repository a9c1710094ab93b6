"""Runs the trunk of one of skrl's shared models once for both heads."""

from typing import Any

from fastrnn.skrl._compat.hooks import Inputs
from fastrnn.skrl._compat.private import SHARED_OUTPUT

_TRUNK = "trunk"


def for_both_heads(policy: object, value: object) -> Inputs:
    """Makes the input that carries the trunk from a call of the policy to one of the value."""
    return {_TRUNK: []} if policy is value and isinstance(policy, SharedTrunk) else {}


class SharedTrunk:
    """Passes the trunk's features from the policy to the value in their inputs, and keeps nothing.

    skrl gives the value the policy's last features, even if the inputs or weights have changed.
    """

    def compute(self, inputs: Inputs, role: str = "") -> tuple[Any, ...]:
        kept = inputs.get(_TRUNK, [])
        features, states = kept.pop() if kept and role != "policy" else (None, {})
        setattr(self, SHARED_OUTPUT, features)
        *results, outputs = super().compute(inputs, role)  # type: ignore[misc]
        if role == "policy" and (features := getattr(self, SHARED_OUTPUT)) is not None:
            kept.append((features, {"rnn": outputs["rnn"]} if "rnn" in outputs else {}))
        setattr(self, SHARED_OUTPUT, None)
        return *results, outputs | states

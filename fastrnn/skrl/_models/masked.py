"""Keeps a categorical policy from the actions that its observation's mask forbids."""

from typing import Any

import torch
from torch import Tensor

from fastrnn.skrl._compat import api, private
from fastrnn.skrl._compat.hooks import Inputs

# Both are finite, so a mask that forbids everything gives a uniform choice and no NaN.
_FORBIDDEN_LOGIT, _FORBIDDEN_PROBABILITY = -1e30, 1e-30


class MaskedActions:
    """Masks the policy's scores, from which its samples, probabilities and entropy all follow.

    The mask is a part of the observation, so the memory stores it and the update sees it again.
    """

    mask_columns: slice
    action_space: Any

    def compute(self, inputs: Inputs, role: str = "") -> tuple[Any, ...]:
        scores, *rest = super().compute(inputs, role)  # type: ignore[misc]
        if role == "value":  # of a shared model
            return scores, *rest
        lowest = _FORBIDDEN_LOGIT if private.gives_logits(self) else _FORBIDDEN_PROBABILITY
        return scores.float().masked_fill(self._forbidden(inputs), lowest), *rest

    def random_act(self, inputs: Inputs, role: str = "") -> Any:
        """Draws uniformly among the allowed actions."""
        forbidden = self._forbidden(inputs)
        scores = torch.rand(forbidden.shape, device=forbidden.device) - forbidden.float()
        return api.pack(likeliest(scores, self.action_space), {})

    def _forbidden(self, inputs: Inputs) -> Tensor:
        forbidden: Tensor = inputs[api.OBSERVATIONS][:, self.mask_columns] == 0
        return forbidden


def likeliest(scores: Tensor, space: Any) -> Tensor:
    """Picks the highest score's choice in each entry of a Discrete or a MultiDiscrete."""
    parts = scores.split(space.nvec.tolist(), dim=1) if hasattr(space, "nvec") else [scores]
    return torch.stack([part.argmax(dim=1) for part in parts], dim=1)

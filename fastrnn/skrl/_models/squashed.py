"""`SquashedGaussianMixin`: a Gaussian policy whose actions stay inside their bounds."""

import math
from typing import Any

import gymnasium
import torch
from skrl.models.torch import GaussianMixin
from torch import Tensor

from fastrnn.skrl._compat import api, private
from fastrnn.skrl._models.actions import float32_bounds

# An action at its bound has no finite inverse. This is about tanh(7).
_LARGEST = 1 - 2e-6


class SquashedGaussianMixin(GaussianMixin):
    """A `GaussianMixin` whose samples pass through a tanh onto the bounds of the action space.

    It takes `GaussianMixin`'s arguments, and needs a `Box` of actions with finite bounds. `compute`
    gives the mean and the log deviation before the tanh, as `[rows, A]`. The log-probability is
    that of the squashed action, and the entropy is an estimate from the last sample. Actions need
    no clipping, so `clip_actions` has no effect. SAC learns badly from clipped actions, so give it
    this policy.

    Example:
        >>> import gymnasium, torch
        >>> from skrl.models.torch import Model
        >>> from fastrnn.skrl import SquashedGaussianMixin
        >>> class Policy(SquashedGaussianMixin, Model):
        ...     def __init__(self, **spaces):
        ...         Model.__init__(self, **spaces, device="cpu")
        ...         SquashedGaussianMixin.__init__(self)
        ...         self.head = torch.nn.Linear(3, 6)
        ...
        ...     def compute(self, inputs, role=""):
        ...         mean, log_std = self.head(inputs["observations"]).chunk(2, dim=1)
        ...         return mean, {"log_std": log_std}
        >>> box = gymnasium.spaces.Box(-2, 2, (3,))
        >>> policy = Policy(observation_space=box, action_space=box)
        >>> actions, outputs = policy.act({"observations": 100 * torch.randn(5, 3)})
        >>> bool(actions.abs().max() <= 2)
        True
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        space = self.action_space
        if not isinstance(space, gymnasium.spaces.Box) or not space.is_bounded():
            raise ValueError(
                f"expected an action space that is a Box with finite bounds, found {space}: give "
                "the model one, such as Box(-1, 1, shape)"
            )
        GaussianMixin.__init__(self, *args, **kwargs)
        private.stop_clipping(self)
        low, high = (torch.tensor(bound, device=self.device) for bound in float32_bounds(space))
        self._s_low, self._s_high = low, high
        self._s_centre, self._s_radius = high / 2 + low / 2, (high / 2 - low / 2).clamp(min=1e-12)
        self._s_sample: Tensor | None = None

    def act(self, inputs: dict[str, Any], role: str = "") -> Any:
        sample, outputs = api.unpack(GaussianMixin.act(self, inputs, role=role))
        self._s_sample = sample = sample.float()
        actions = self._squash(sample)
        # While acting, the probability is that of the action as it will be stored and replayed.
        if "taken_actions" in inputs or not self.training:
            unit = (inputs.get("taken_actions", actions) - self._s_centre) / self._s_radius
            sample = unit.clamp(-_LARGEST, _LARGEST).atanh()
        log_prob = GaussianMixin.distribution(self).log_prob(sample) - self._log_slope(sample)
        if reduction := private.log_prob_reduction(self):
            log_prob = reduction(log_prob, dim=-1, keepdim=True)
        outputs |= {"log_prob": log_prob, "mean_actions": self._squash(outputs["mean_actions"])}
        return api.pack(actions, outputs)

    def get_entropy(self, role: str = "") -> Tensor:
        """Estimates the entropy from the last sample, without bias. It has no closed form."""
        entropy: Tensor = GaussianMixin.get_entropy(self, role=role)
        if self._s_sample is None:
            return entropy
        return entropy + self._log_slope(self._s_sample).sum_to_size(entropy.shape)

    def _squash(self, x: Tensor) -> Tensor:
        # The clamp only undoes rounding.
        return (self._s_centre + self._s_radius * x.tanh()).clamp(self._s_low, self._s_high)

    def _log_slope(self, x: Tensor) -> Tensor:
        """Computes log(radius * (1 - tanh(x)^2)), and stays finite where the tanh saturates."""
        return self._s_radius.log() + 2 * (math.log(2) - x - torch.nn.functional.softplus(-2 * x))

"""The private names of skrl's agents, models and resources, which are alike in both versions.

None is read with a default, so a name that skrl drops raises where it is used.
"""

from operator import attrgetter
from typing import Any

from skrl.models.torch import (
    CategoricalMixin,
    DeterministicMixin,
    GaussianMixin,
    MultivariateGaussianMixin,
)

value_scaler = attrgetter("_value_preprocessor")
exploration_noise = attrgetter("_exploration_noise")
smoothing_noise = attrgetter("_smooth_regularization_noise")
target_entropy = attrgetter("_target_entropy")
kl_factors = attrgetter("_kl_factor", "_lr_factor")  # the band's width, and the rate's factor
moments_adder = attrgetter("_parallel_variance")  # a running scaler's: (mean, variance, count)
log_prob_reduction = attrgetter("_g_reduction")  # a Gaussian model's: such as torch.sum, or None
ENTROPY_COEFFICIENT = "_entropy_coefficient"  # SAC's: a fixed one, or a copy of the learnt one
SHARED_OUTPUT = "_shared_output"  # the trunk's features, which a shared model keeps for its value


def start_rollout(agent: Any) -> None:
    """Zeroes PPO's count of steps towards its next update."""
    agent._rollout = 0


def show_states(agent: Any, states: dict[str, Any]) -> None:
    """Puts the live states where Isaac Lab's exporter reads and sets them."""
    agent._rnn, agent._rnn_initial_states = any(states.values()), states


def clips_values(model: Any) -> bool:
    """Tells whether a deterministic model has `clip_actions=True`."""
    return isinstance(model, DeterministicMixin) and bool(model._d_clip_actions)


def clips_samples(model: Any) -> bool:
    """Tells whether a Gaussian model has `clip_actions=True`."""
    if isinstance(model, GaussianMixin):
        return bool(model._g_clip_actions)
    return isinstance(model, MultivariateGaussianMixin) and bool(model._mg_clip_actions)


def gives_logits(model: Any) -> bool:
    """Tells whether a categorical model's network gives logits, or else probabilities."""
    single = isinstance(model, CategoricalMixin)
    return bool(model._c_unnormalized_log_prob if single else model._mc_unnormalized_log_prob)


def stop_clipping(model: Any) -> None:
    """Turns a model's `clip_actions` and `clip_mean_actions` off."""
    if isinstance(model, GaussianMixin):
        model._g_clip_actions = model._g_clip_mean_actions = False
    elif isinstance(model, MultivariateGaussianMixin):
        model._mg_clip_actions = model._mg_clip_mean_actions = False
    elif isinstance(model, DeterministicMixin):
        model._d_clip_actions = False

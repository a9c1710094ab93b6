"""Wraps environments so that an agent hears of an episode's end at the right step."""

import copy
import weakref
from typing import Any

import gymnasium
import numpy as np
import torch
from skrl.envs.wrappers import torch as wrappers

from fastrnn.skrl._compat import environments
from fastrnn.skrl._previous_step import PreviousStep


def wrap_env(
    env: Any,
    wrapper: str = "auto",
    verbose: bool = True,
    *,
    previous_action: bool = False,
    previous_reward: bool = False,
) -> Any:
    """Wraps an environment as skrl's `wrap_env` does, and makes it reset within the step.

    By default gymnasium's vector environments reset on the step after an episode ends. An agent
    would store a transition that never happened, and start the new episode's state from the old
    one's last observation. This converts a plain `SyncVectorEnv` or `AsyncVectorEnv`. Any other
    vector must be in `AutoresetMode.SAME_STEP` already. So that agents can tell how an episode
    ended, importing `fastrnn.skrl` makes skrl's gymnasium wrapper add the key `resets_late`,
    `shows_final_obs` or `none_truncated` to `infos` where that applies.

    With `previous_action` or `previous_reward`, the observation space changes:

    - A vector grows longer: the observation, the action, and then the reward.
    - A `Discrete` or a `MultiDiscrete` becomes one-hot, and then grows in the same way.
    - A `Tuple` gains members.
    - A `Dict` gains the keys `previous_action` and `previous_reward`. skrl lays a `Dict` out in the
      order of its sorted keys.
    - An image becomes the key `observation` of such a `Dict`.

    Args:
        env: anything that skrl's `wrap_env` takes, or an environment that it has wrapped.
        wrapper: the name of skrl's wrapper.
        verbose: lets skrl log which wrapper it chose.
        previous_action: appends the action that led to each observation, one-hot if discrete.
        previous_reward: appends the reward that came with it. Both are zero on an episode's first
            step.

    Returns:
        A skrl environment, whose observations are `[num_envs, F]`.

    Example:
        >>> import gymnasium
        >>> from fastrnn.skrl import wrap_env
        >>> vector = gymnasium.make_vec("CartPole-v1", 8, "sync")
        >>> env = wrap_env(vector, verbose=False, previous_action=True)
        >>> env.reset()[0].shape  # 4 numbers of the task's, and 2 of the action's
        torch.Size([8, 6])
    """
    if not isinstance(env, (wrappers.Wrapper, wrappers.MultiAgentEnvWrapper)):
        env = wrappers.wrap_env(env, wrapper, verbose)
    environments.wrap_vector(env, _SameStep)
    if previous_action or previous_reward:
        return PreviousStep(env, previous_action, previous_reward)
    return env


def report_episode_ends(env: Any, agent: Any) -> None:
    """Makes `env` itself reset the agent's states, for loops that record no transitions.

    It stores nothing and reads nothing from the device, so a loop that does record is unaffected.
    """
    environments.wrap_vector(env, _SameStep)
    step, reset, listener = env.step, env.reset, weakref.ref(agent)

    def forget(done: torch.Tensor) -> None:
        # With another number of environments, the agent is acting in another environment.
        if (agent := listener()) and (live := agent._live()).num_envs == len(done):
            live.forget(done.reshape(-1, 1).to(agent.device))

    def reporting_step(actions: Any) -> Any:
        _, _, terminated, truncated, _ = result = step(actions)
        forget(terminated.logical_or(truncated))
        return result

    def reporting_reset(*args: Any, **kwargs: Any) -> Any:
        # In training, only what the memory holds may end an episode, or a replay would differ.
        if (agent := listener()) and not (agent.training or environments.ignores_reset(env)):
            forget(torch.ones(env.num_envs, dtype=torch.bool, device=agent.device))
        return reset(*args, **kwargs)

    env.step, env.reset = reporting_step, reporting_reset


class _SameStep(gymnasium.vector.VectorWrapper):
    """Resets the rows whose episodes have ended within the step that ended them."""

    resets_ended_rows = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        mode = environments.autoreset_mode(env)
        self._resets_itself = mode == "SAME_STEP"
        # Only these two reset some rows alone, and a wrapper would take that for a reset of all.
        kinds = gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv
        if not self._resets_itself and (mode is None or not isinstance(env, kinds)):
            raise ValueError(
                f"expected a vector environment that resets within the step, found {env} in mode "
                f"{mode}: with gymnasium 1.1 or later, give make_vec vectorization_mode='sync' and "
                "vector_kwargs={'autoreset_mode': gymnasium.vector.AutoresetMode.SAME_STEP}. If a "
                "vector wrapper refuses that, wrap each environment instead, with wrappers=[...]"
            )

    def __getattr__(self, name: str) -> Any:
        """Passes on what only the environment has, such as `call`, which skrl uses."""
        if name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def step(self, actions: Any) -> Any:
        if isinstance(self.single_action_space, gymnasium.spaces.Discrete):
            actions = actions.reshape(self.num_envs)  # skrl 1.4 gives a column
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        done = np.logical_or(terminated, truncated)
        if not self._resets_itself and done.any():
            infos = infos | {environments.FINAL_OBS: copy.deepcopy(observations)}
            observations, _ = self.env.reset(options={"reset_mask": done})
        return observations, rewards, terminated, truncated, infos

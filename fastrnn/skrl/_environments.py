"""Environments whose episode ends reach an agent at the right step."""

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
    """Wraps an environment as skrl's `wrap_env` does, or takes one that skrl has wrapped.

    By default gymnasium's vector environments reset on the step after an episode ends. An agent
    would store a transition that never happened, and start the new episode's state from the old
    one's last observation. Here they reset within the step, or this raises.

    Args:
        previous_action: appends the action that led to each observation, one-hot if discrete.
        previous_reward: appends the reward that came with it. Both are zero on an episode's first
            step.
    """
    if not isinstance(env, (wrappers.Wrapper, wrappers.MultiAgentEnvWrapper)):
        env = wrappers.wrap_env(env, wrapper, verbose)
    environments.wrap_vector(env, _SameStep)
    if previous_action or previous_reward:
        return PreviousStep(env, previous_action, previous_reward)
    return env


def report_episode_ends(env: Any, agent: Any) -> None:
    """Makes `env` itself reset the agent's states, for loops that record no transitions.

    Nothing is stored or read from the device, so a loop that does record is none the worse.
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

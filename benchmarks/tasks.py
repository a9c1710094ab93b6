"""gymnasium's tasks with a part of each observation hidden, for `--env benchmarks.tasks:Id`.

P keeps a task's positions, and V its velocities. Rewards and dynamics are gymnasium's own.
"""

import gymnasium
import numpy as np


def partly_observed(task: str, kept: list[int]) -> gymnasium.Env:
    env = gymnasium.make(task, disable_env_checker=True)
    space = gymnasium.spaces.Box(-np.inf, np.inf, (len(kept),))
    return gymnasium.wrappers.TransformObservation(env, lambda state: state[kept], space)


for name, task, kept in (
    ("PendulumP-v1", "Pendulum-v1", [0, 1]),
    ("PendulumV-v1", "Pendulum-v1", [2]),
    ("CartPoleP-v1", "CartPole-v1", [0, 2]),
    ("AcrobotP-v1", "Acrobot-v1", [*range(4)]),
    ("HalfCheetahP-v5", "HalfCheetah-v5", [*range(8)]),
    ("HopperP-v5", "Hopper-v5", [*range(5)]),
    ("Walker2dP-v5", "Walker2d-v5", [*range(8)]),
    ("ReacherP-v5", "Reacher-v5", [*range(6), 8, 9]),
):
    gymnasium.register(name, partly_observed, kwargs={"task": task, "kept": kept})

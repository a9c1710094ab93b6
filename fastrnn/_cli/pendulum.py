"""gymnasium's Pendulum-v1 without its velocity, batched in torch.

One observation does not show which way the pendulum swings, so a policy needs memory.
"""

import math
from collections.abc import Callable
from typing import Any

import gymnasium
import torch
from skrl.envs.wrappers.torch import Wrapper
from torch import Tensor

EPISODE_STEPS = 200
_GRAVITY, _TIME_STEP, _MAX_SPEED, _MAX_TORQUE = 10.0, 0.05, 8.0, 2.0  # mass and length are 1
STEPS_A_SECOND = 1 / _TIME_STEP
_PIXELS, _ROD_RADIUS = 256, 0.07  # of a frame's side; in lengths of the rod


class Pendulum(Wrapper):
    """Like Isaac Lab's environments, it resets within the step that ends an episode."""

    observation_space = gymnasium.spaces.Box(-1.0, 1.0, (2,))
    action_space = gymnasium.spaces.Box(-_MAX_TORQUE, _MAX_TORQUE, (1,))
    state_space = None
    num_envs = 1
    device = torch.device("cpu")
    unwrapped = property(lambda self: self)
    on_frame: Callable[[Any], None] | None = None  # is given a frame after each step

    def __init__(self, num_envs: int, device: torch.device, seed: int) -> None:
        super().__init__(None)
        self.num_envs, self.device = num_envs, device
        self._generator = torch.Generator().manual_seed(seed)
        self.reset()

    def reset(self) -> tuple[Tensor, dict[str, Any]]:
        uniform = torch.rand(2, self.num_envs, 1, generator=self._generator).to(self.device) * 2 - 1
        self.angle, self.speed = uniform[0] * math.pi, uniform[1]
        self._steps = 0
        return self._observe(), {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Any]]:
        torque = actions.clamp(-_MAX_TORQUE, _MAX_TORQUE)
        from_top = (self.angle + math.pi) % math.tau - math.pi
        reward = -(from_top.square() + 0.1 * self.speed.square() + 0.001 * torque.square())
        acceleration = 1.5 * _GRAVITY * self.angle.sin() + 3 * torque
        self.speed = (self.speed + acceleration * _TIME_STEP).clamp(-_MAX_SPEED, _MAX_SPEED)
        self.angle = self.angle + self.speed * _TIME_STEP

        if self.on_frame:
            self.on_frame(self.render())

        self._steps += 1
        terminated = torch.zeros_like(reward, dtype=torch.bool)
        truncated = torch.full_like(terminated, self._steps == EPISODE_STEPS)
        infos = {}
        if self._steps == EPISODE_STEPS:
            infos["final_obs"] = self._observe()
            self.reset()
        return self._observe(), reward, terminated, truncated, infos

    def _observe(self) -> Tensor:
        return torch.cat([self.angle.cos(), self.angle.sin()], dim=1)

    def state(self) -> None:
        """There is no privileged state."""

    def render(self, *args: Any, **kwargs: Any) -> Any:
        """Draws the first pendulum, as a NumPy array of `[height, width, 3]` bytes."""
        angle, line = self.angle[0].item(), torch.linspace(1.2, -1.2, _PIXELS)
        up, left = torch.meshgrid(line, line, indexing="ij")
        along = (up * math.cos(angle) + left * math.sin(angle)).clamp(0, 1)
        distance = torch.hypot(up - along * math.cos(angle), left - along * math.sin(angle))
        rod, paper = torch.tensor([[31, 119, 180], [255, 255, 255]], dtype=torch.uint8)
        return torch.where(distance[..., None] < _ROD_RADIUS, rod, paper).numpy()

    def close(self) -> None:
        """There is nothing to release."""

"""Films an episode of an agent, for `fastrnn eval --video`."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from fastrnn import _files
from fastrnn._cli import evaluation, pendulum, tasks
from fastrnn._cli.settings import Settings
from fastrnn._rl import random_numbers
from fastrnn.skrl import evaluate

_NEEDS = {".gif": ["imageio"], ".mp4": ["imageio", "imageio_ffmpeg"]}
_USUAL_FPS = 30  # for a task that names none
_FASTEST_GIF = 50  # frames a second; viewers slow a faster one down to 10


def _check(file: Path) -> None:
    """Raises ValueError or ImportError if no video can be written there."""
    if file.suffix.lower() not in _NEEDS:
        raise ValueError(f"expected --video to end in .gif or .mp4, found {file}")
    if file.exists():
        raise ValueError(f"{file} exists: remove it, or give another name")
    try:
        for module in _NEEDS[file.suffix.lower()]:
            importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{error}. --video needs the [video] extra of fastrnn") from error


def record(settings: Settings, agent: Any, seed: int | None, file: Path) -> None:
    """Writes the frames of one episode. For a gymnasium task, it is the evaluation's first."""
    _check(file)
    seed = settings.evaluation_seed if seed is None else seed
    random_numbers.seed(tasks.episode_seed(seed, 0))  # as an evaluation does
    with _files.drafting(file) as draft, contextlib.closing(_Film(draft)) as film:
        if settings.own["env"] is None:
            env = settings.environments(1, agent.device, seed)
            env.unwrapped.on_frame = functools.partial(film.add, fps=pendulum.STEPS_A_SECOND)
        else:
            changes = {
                "env_kwargs": settings.own["env_kwargs"] | {"render_mode": "rgb_array"},
                "outer": lambda env: _Filmed(
                    evaluation.Cut(env, evaluation.LONGEST_EPISODE), film.add
                ),
            }
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*render_mode")  # an error says the same
                env = settings.environments(1, agent.device, seed, vectorization="sync", **changes)
        with contextlib.closing(env):
            total = evaluate(agent, env, 1).item()
    print(f"saved {file}, of an episode whose return is {total:.5g}")


class _Film:
    """Writes frames as they come."""

    def __init__(self, file: Path) -> None:
        self._file, self._writer, self._frames = file, None, 0

    def add(self, frame: Any, fps: float) -> None:
        is_gif = self._file.suffix.lower() == ".gif"
        stride = -(-fps // _FASTEST_GIF) if is_gif else 1
        if self._writer is None:
            gif = {"duration": 1000 * stride / fps, "loop": 0}
            options = gif if is_gif else {"fps": fps, "macro_block_size": 1}
            self._writer = importlib.import_module("imageio.v2").get_writer(self._file, **options)
        if self._frames % stride == 0:
            odd = [
                (0, 0 if is_gif else size % 2) for size in frame.shape[:2]
            ]  # which H.264 refuses
            self._writer.append_data(np.pad(frame, [*odd, (0, 0)], mode="edge"))
        self._frames += 1

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class _Filmed(gymnasium.Wrapper):
    """Renders before its first step and after every step, but never after a reset."""

    def __init__(self, env: Any, add: Callable[[Any, float], None]) -> None:
        super().__init__(env)
        self._add, self._has_begun = add, False

    def step(self, action: Any) -> Any:
        if not self._has_begun:
            self._has_begun = True
            self._shoot()
        result = self.env.step(action)
        self._shoot()
        return result

    def _shoot(self) -> None:
        try:
            frame = np.asarray(self.env.render())
        except Exception as error:  # each renderer has its own, as for a missing display
            cause = f"{type(error).__name__}: {error}"
            advice = ". With no display, MuJoCo needs MUJOCO_GL=egl or osmesa" * ("mjr_" in cause)
            raise ValueError(f"the task cannot render: {cause}{advice}") from error
        if frame.ndim != 3:
            raise ValueError("--video needs a task that renders images in the mode 'rgb_array'")
        self._add(frame, self.metadata.get("render_fps") or _USUAL_FPS)

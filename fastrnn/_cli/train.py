"""`fastrnn train`: trains, saves, and evaluates an agent on the built-in task."""

import itertools
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from skrl.trainers.torch import SequentialTrainer

from fastrnn._cli import recipe
from fastrnn._cli.pendulum import EPISODE_STEPS, Pendulum
from fastrnn.skrl import PPO_RNN

EVALUATION_EPISODES = 500
_CHECKPOINT, _CURVE = "agent.pt", "learning-curve.png"


def run(
    agent: str,
    cell: str,
    seed: int,
    timesteps: int | None,
    device: torch.device | None,
    out: Path | None,
) -> int:
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    timesteps = timesteps or recipe.TIMESTEPS
    folder = _make_folder(out, f"{agent}-{cell}-seed{seed}")
    torch.manual_seed(seed)
    env = Pendulum(recipe.ENVIRONMENTS, device, seed)
    learner = recipe.ppo(env, cell, timesteps)
    title = f"{agent.upper()} with {cell.upper()} layers, on a pendulum that hides its velocity"
    print(title)
    print(f"device: {device}, backend: {learner.policy.backend()}")

    settings = {"timesteps": timesteps, "headless": True, "close_environment_at_exit": False}
    trainer = SequentialTrainer(env=env, agents=learner, cfg=settings)
    start, status = time.perf_counter(), 0
    try:
        trainer.train()
        seconds = time.perf_counter() - start
        print(f"trained on {timesteps * env.num_envs:,} transitions in {seconds:.0f} s")
    except KeyboardInterrupt:
        print("\ninterrupted: keeping what has been learnt so far")
        status = 130

    learner.save(str(folder / _CHECKPOINT))
    _plot(env, title, folder / _CURVE)
    print(f"saved {folder / _CHECKPOINT} and {folder / _CURVE}")
    print(f"return: {evaluate(learner, Pendulum(EVALUATION_EPISODES, device, seed + 1)):.1f}")
    return status


def evaluate(agent: PPO_RNN, env: Pendulum) -> float:
    """The mean return of one episode in each environment, taking the policy's mean action."""
    agent.enable_training_mode(False, apply_to_models=True)
    agent.reset_states()
    observations, _ = env.reset()
    for _ in range(EPISODE_STEPS):
        _, outputs = agent.act(observations, None, timestep=0, timesteps=0)
        observations, *_ = env.step(outputs["mean_actions"])
    return env.returns[-1]


def _make_folder(out: Path | None, name: str) -> Path:
    """Before training, so that a bad path costs nothing. It never overwrites an earlier run."""
    if out is None:
        names = (Path("runs", f"{name}-{number}") for number in itertools.count(1))
        out = next(path for path in names if not path.exists())
    if (out / _CHECKPOINT).exists():
        raise FileExistsError(f"{out / _CHECKPOINT} exists: move it, or give another --out")
    out.mkdir(parents=True, exist_ok=True)
    (out / _CURVE).touch()
    return out


def _plot(env: Pendulum, title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    transitions = [(i + 1) * EPISODE_STEPS * env.num_envs for i in range(len(env.returns))]
    axes.plot(transitions, env.returns, marker=".")
    axes.set(title=title, xlabel="transitions", ylabel="mean return while exploring")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)

import dataclasses

import pytest

from benchmarks import learning


@pytest.mark.parametrize("name", learning.TASKS)
def test_every_arm_runs_and_is_reported(name, monkeypatch, tmp_path):
    task = learning.TASKS[name]
    brief = dataclasses.replace(task.recipe, timesteps=204, environments=2)
    monkeypatch.setitem(
        learning.TASKS,
        name,
        task._replace(recipe=brief.but(learning_epochs=1) if brief.agent == "ppo" else brief),
    )
    monkeypatch.setattr(learning.tasks, "EVALUATION_EPISODES", 2)
    runs = [learning.learn(name, arm, seed=0) for arm in learning.ARMS]
    assert all(run["curve"] for run in runs)
    assert learning.table(runs).count("**") == 2 * len(learning.ARMS)
    learning.plot(runs, tmp_path / "learning.png")
    assert (tmp_path / "learning.png").stat().st_size


def test_each_task_keeps_to_its_budget():
    budgets = {"pendulum-ppo": 500_000, "cartpole-ppo": 100_000, "popgym-ppo": 1_000_000}
    for name, transitions in budgets.items():
        recipe = learning.TASKS[name].recipe
        assert recipe.timesteps * recipe.environments <= transitions
    sac = learning.TASKS["pendulum-sac"].recipe
    assert sac.timesteps * sac.cfg.get("gradient_steps", 1) <= 5_000

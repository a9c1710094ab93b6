"""Builds and trains rl_games' agents or ours."""

import copy

import torch

from benchmarks.frameworks import with_rl_games
from tests.frameworks.checks import SMALL

ADAPTIVE = {"lr_schedule": "adaptive", "kl_threshold": 1e-4}
trained = with_rl_games.weights


def configuration(sizes=SMALL, central=False, network=(), rnn=(), device="cpu", **config):
    params = with_rl_games.configuration(sizes, device, "runs")
    params["network"].update(network)
    params["network"]["rnn"].update(rnn)
    params["config"].update(config)
    if central:
        params["config"]["central_value_config"] = with_rl_games.central_value(params, sizes)
    return params


def discrete(params):
    params["network"]["space"] = {"discrete": None}
    params["config"]["env_config"]["discrete"] = True
    return params | {"algo": {"name": "a2c_discrete"}, "model": {"name": "discrete_a2c"}}


def made(params, ours, kind=None):
    """An agent that is ready for its first epoch."""
    runner = with_rl_games.runner(copy.deepcopy(params), ours)
    if kind:
        runner.algo_factory.register_builder(runner.algo_name, kind)
    return with_rl_games.ready_agent(runner)


def epochs(agent, count):
    """Returns what each would log."""
    logs = []
    for _ in range(count):
        agent.update_epoch()
        *losses, rate, _ = agent.train_epoch()[4:]
        rates = [rate, agent.last_lr, agent.optimizer.param_groups[0]["lr"], agent.entropy_coef]
        logs.append({"losses": [torch.stack(each).detach() for each in losses], "rates": rates})
    return logs


@torch.no_grad()
def roll_out_ahead(agent):
    """The next epoch is then an update alone."""
    agent.set_eval()
    batch = agent.play_steps_rnn()
    agent.play_steps_rnn = lambda: batch

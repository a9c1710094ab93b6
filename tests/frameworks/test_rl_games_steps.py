"""rl_games' updates with the rate and the losses on the device. On the CPU they run eagerly."""

import pytest
import torch
from rl_games.algos_torch import a2c_continuous
from rl_games.common import schedulers

from tests.frameworks.checks import SMALL, Reads, assert_learns_as_stock
from tests.frameworks.rl_games_runs import (
    ADAPTIVE,
    configuration,
    epochs,
    made,
    roll_out_ahead,
    trained,
)

pytestmark = [pytest.mark.filterwarnings("error:fastrnn leaves"), pytest.mark.usefixtures("folder")]

SCHEDULES = {
    "after each minibatch": (ADAPTIVE, 1),
    "after each epoch": (ADAPTIVE | {"schedule_type": "standard"}, SMALL.epochs),
    "to the most": (ADAPTIVE | {"kl_threshold": 10.0}, 1),
    "linear": ({"lr_schedule": "linear", "schedule_entropy": True, "entropy_coef": 0.5}, 0),
    "none": ({}, 0),
}


def reads(agent):
    """Of an update, with no rollout."""
    roll_out_ahead(agent)
    with Reads() as mode:
        agent.train_epoch()
    return mode.count


def assert_trains_as_stock(params, then=lambda agent: None, kind=None):
    """Returns our agent."""
    agents, logs = {}, {}

    def train(ours):
        agent = agents[ours] = made(params, ours, kind)
        then(agent)
        start = trained(agent)
        logs[ours] = epochs(agent, 3)
        return start, trained(agent)

    assert_learns_as_stock(train)
    torch.testing.assert_close(logs[True], logs[False], rtol=1e-4, atol=1e-6)
    assert [log["rates"] for log in logs[True]] == [log["rates"] for log in logs[False]]
    return agents[True]


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_schedule_learns_and_logs_what_rl_games_does_with_few_reads(name):
    settings, count = SCHEDULES[name]
    assert reads(assert_trains_as_stock(configuration(**settings))) == count


def test_the_central_value_logs_its_loss_with_no_read_for_each_minibatch():
    logged = {}

    def listen(agent):
        own = logged[len(logged)] = []
        agent.central_value_net.writter.add_scalar = lambda *x: own.append((x[0], float(x[1])))

    agent = assert_trains_as_stock(configuration(central=True), listen)
    assert [name for name, _ in logged[1]] == ["losses/cval_loss", "info/cval_lr"] * 3
    assert [x for _, x in logged[1]] == pytest.approx([x for _, x in logged[0]], rel=1e-4)
    assert reads(agent) == 1


def test_the_optimizers_rate_may_differ_from_the_agents_as_after_a_restore():
    assert_trains_as_stock(configuration(**ADAPTIVE), lambda agent: agent.update_lr(5e-3))


def test_a_version_with_another_schedule_keeps_its_own(monkeypatch):
    def update(self, rate, entropy_coef, epoch, frames, divergence):
        return rate * (1.2 if divergence < self.kl_threshold else 0.7), entropy_coef

    monkeypatch.setattr(schedulers.AdaptiveScheduler, "update", update)
    assert reads(assert_trains_as_stock(configuration(**ADAPTIVE))) == 4


class Watchful(a2c_continuous.A2CAgent):
    def calc_gradients(self, batch):
        self.critic_coef = 1000 * self.last_lr
        super().calc_gradients(batch)


class Slowing(a2c_continuous.A2CAgent):
    def trancate_gradients_and_step(self):
        self.optimizer.param_groups[0]["lr"] /= 2
        super().trancate_gradients_and_step()


class Bounding(a2c_continuous.A2CAgent):
    def bound_loss(self, mu):
        return 1e4 * mu.square().sum(-1) + 1e3 * (mu - self.obs["obs"].mean()).abs().sum(-1)


@pytest.mark.parametrize("kind", [Watchful, Slowing, Bounding])
def test_an_agent_of_the_users_learns_what_it_would(kind):
    assert_trains_as_stock(configuration(**ADAPTIVE), kind=kind)


def test_another_optimizer_keeps_rl_games_steps():
    def replace(agent):
        agent.optimizer = torch.optim.RMSprop(agent.model.parameters(), agent.last_lr, eps=1e-3)

    assert_trains_as_stock(configuration(**ADAPTIVE), replace)


def test_the_switch_is_a_key_of_the_configuration():
    with pytest.raises(RuntimeError, match="expected a CUDA device for CUDA graphs, found cpu"):
        made(configuration(cuda_graph=True), True)
    with pytest.raises(ValueError, match="'auto', True or False, found 'off'"):
        made(configuration(cuda_graph="off"), True)

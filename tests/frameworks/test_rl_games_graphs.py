"""rl_games' updates as CUDA graphs, on a GPU or on the mock one."""

import copy
import warnings

import pytest
import torch
from rl_games.algos_torch import a2c_continuous

from tests.frameworks.checks import (
    ON_A_GPU,
    TINY,
    assert_learns_as_stock,
    assert_replays_equal_eager_steps,
    counting,
)
from tests.frameworks.rl_games_runs import (
    ADAPTIVE,
    configuration,
    discrete,
    epochs,
    made,
    roll_out_ahead,
    trained,
)
from tests.frameworks.test_rl_games_steps import Bounding, Slowing

pytestmark = [*ON_A_GPU, pytest.mark.usefixtures("folder")]
STEPS = TINY.epochs * TINY.minibatches
# Up to 1.6.1 the statistics rest after an update's first epoch, which takes a second graph.
WARM_UP = 3 if hasattr(a2c_continuous.A2CAgent, "calc_losses") else 6
slow = pytest.mark.slow


def on_the_gpu(**changes):
    return configuration(TINY, device="cuda", **changes)


def training(params, kind=None, then=lambda agent: None, between=lambda agent: None):
    def train(mode):
        agent = made(params | {"config": params["config"] | {"cuda_graph": mode}}, True, kind)
        then(agent)
        logs = epochs(agent, 2)
        between(agent)
        logs += epochs(agent, 2)
        state = agent.get_full_state_weights()
        saved = [
            list(state[key].values()) for key in ("model", "assymetric_vf_nets") if key in state
        ]
        return logs, saved, agent.scaler.get_scale()

    return train


def test_a_minibatch_is_one_replay_and_reads_are_few(replays):
    agent = made(on_the_gpu(central=True, **ADAPTIVE), True)
    epochs(agent, 3)
    roll_out_ahead(agent)
    with counting() as counts:
        agent.train_epoch()
    assert replays[-2 * STEPS :] == [1] * 2 * STEPS
    assert counts in ({}, {"graph_launches": 2 * STEPS, "syncs": 2})


CASES = {
    "adaptive": lambda: on_the_gpu(**ADAPTIVE),
    "mixed precision": lambda: on_the_gpu(mixed_precision=True, **ADAPTIVE),
    "each epoch": lambda: on_the_gpu(
        schedule_type="standard", rnn={"layer_norm": True}, **ADAPTIVE
    ),
    "linear": lambda: on_the_gpu(
        lr_schedule="linear", schedule_entropy=True, entropy_coef=0.5, max_epochs=9
    ),
    "no normalizers": lambda: on_the_gpu(normalize_input=False, normalize_value=False),
    "discrete": lambda: discrete(on_the_gpu(**ADAPTIVE)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "adaptive" else slow) for name in CASES]
)
def test_replays_learn_and_log_what_eager_steps_do(name, replays):
    warm_up = 3 if name in ("no normalizers", "discrete") else WARM_UP
    assert_replays_equal_eager_steps(training(CASES[name]()), replays, 4 * STEPS - warm_up)


@pytest.mark.parametrize("mixed", [False, pytest.param(True, marks=slow)])
def test_the_central_value(mixed, replays):
    params = on_the_gpu(central=True)
    params["config"]["central_value_config"] |= {"mixed_precision": mixed, "truncate_grads": True}
    assert_replays_equal_eager_steps(training(params), replays, 8 * STEPS - WARM_UP - 3)


@slow
def test_replays_learn_stocks_weights():
    def train(ours):
        agent = made(on_the_gpu(central=True, **ADAPTIVE), ours)
        start = trained(agent)
        epochs(agent, 3)
        return start, trained(agent)

    assert_learns_as_stock(train, tolerance=1e-3)


@slow
def test_a_compiled_model_is_replayed(replays):
    def compile_(agent):
        agent.model = torch.compile(agent.model, backend="eager")

    train = training(on_the_gpu(), then=compile_)
    assert_replays_equal_eager_steps(train, replays, 4 * STEPS - WARM_UP)


def restore(agent):
    state = copy.deepcopy(agent.get_full_state_weights())
    epochs(agent, 1)
    agent.set_full_state_weights(state)


@slow
@pytest.mark.parametrize(
    "change",
    [
        lambda agent: setattr(agent, "e_clip", 1e-3),
        lambda agent: setattr(agent.scheduler, "kl_threshold", 10.0),
        lambda agent: agent.model.running_mean_std.running_mean.add_(1),
        restore,
    ],
    ids=["a setting", "the schedule", "the statistics", "a checkpoint"],
)
def test_a_change_after_the_capture_is_followed(change, replays):
    assert_replays_equal_eager_steps(training(on_the_gpu(**ADAPTIVE), between=change), replays)


@slow
def test_a_loss_of_the_users_may_read_the_rollouts_last_observations():
    train = training(on_the_gpu(), Bounding)
    with warnings.catch_warnings():  # whether it settles on eager steps depends on the version
        warnings.filterwarnings("ignore", ".*(keeps changing|another number or tensor)")
        torch.testing.assert_close(train("auto"), train(False))


@slow
def test_with_several_processes_the_graph_is_cut_around_the_all_reduce(replays, monkeypatch):
    def join(agent):
        for each in (agent, agent.central_value_net):
            each.multi_gpu, each.world_size, each.device_name = True, 2, "cuda"

    monkeypatch.setattr(torch.distributed, "all_reduce", lambda x, op: x.add_(x.flip(-1) / 2))
    monkeypatch.setattr(torch.distributed, "broadcast", lambda x, source: None)
    train = training(on_the_gpu(central=True), then=join)
    assert_replays_equal_eager_steps(train, replays, 8 * STEPS - WARM_UP - 3, graphs=2)


class Own(a2c_continuous.A2CAgent):
    calc_gradients = a2c_continuous.A2CAgent.calc_gradients


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        (Own, {}, "expected rl_games' own calc_gradients"),
        pytest.param(Slowing, {}, "own trancate_gradients_and_step", marks=slow),
        pytest.param(None, {"use_diagnostics": True}, "use_diagnostics", marks=slow),
    ],
)
def test_it_says_once_why_there_is_no_graph(kind, changes, cause):
    with pytest.warns(UserWarning, match=f"cannot be a CUDA graph: .*({cause})") as caught:
        epochs(made(on_the_gpu(**changes), True, kind), 2)
    assert sum("CUDA graph" in str(each.message) for each in caught) == 1
    with pytest.raises(RuntimeError, match=cause):
        epochs(made(on_the_gpu(cuda_graph=True, **changes), True, kind), 2)

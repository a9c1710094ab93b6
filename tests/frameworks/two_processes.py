"""Run by `test_processes.py` as one of two ranks: `two_processes.py FRAMEWORK RANK FOLDER`."""

import functools
import os
import sys

import torch

from tests.frameworks.checks import assert_learns_as_stock


def rsl_rl(rank, one_objects, ours):
    from benchmarks.frameworks import with_rsl_rl
    from tests.frameworks.rsl_rl_runs import build

    runner = build(ours, settings={"desired_kl": 1e-3, "learning_rate": 5e-3})
    alg, start = runner.alg, with_rsl_rl.weights(runner)
    alg.is_multi_gpu, alg.gpu_world_size, alg.gpu_global_rank = True, 2, rank
    if one_objects and rank:
        alg.optimizer.step = functools.partial(alg.optimizer.step)
    torch.manual_seed(rank)
    runner.learn(3)
    assert not ours or bool(alg._graphed_update._copies) != one_objects  # so our steps were taken
    return start, with_rsl_rl.weights(runner)


def rl_games(rank, adaptive, ours):
    from tests.frameworks.rl_games_runs import ADAPTIVE, configuration, epochs, made, trained

    agent = made(configuration(central=True, **ADAPTIVE if adaptive else {}), ours)
    start = trained(agent)
    for each in (agent, agent.central_value_net):
        each.multi_gpu, each.world_size = True, 2
    torch.manual_seed(rank)
    epochs(agent, 3)
    return start, trained(agent)


if __name__ == "__main__":
    framework, rank, folder = sys.argv[1:]
    os.chdir(folder)
    torch.set_num_threads(1)
    store = torch.distributed.FileStore("store", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=int(rank), world_size=2)
    for case in (False, True):
        assert_learns_as_stock(functools.partial(globals()[framework], int(rank), case))
    torch.distributed.destroy_process_group()

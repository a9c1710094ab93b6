"""One process of a distributed run over gloo: `python -m tests.skrl.agents.rank FOLDER`."""

import os
import sys
from pathlib import Path
from unittest import mock

import torch

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", (FOLDER / "store").as_uri(), rank=RANK, world_size=2)
# skrl would start NCCL when it is imported.
with mock.patch("torch.distributed.init_process_group"), mock.patch("torch.cuda.set_device"):
    from skrl.resources.schedulers.torch import KLAdaptiveLR

    from fastrnn.skrl import PPO_RNN, SAC_RNN
    from tests.skrl.environments import Logged, Noise
    from tests.skrl.sample_models import critics, policy, value
    from tests.skrl.setups import SCALERS, make_agent, scaler, trainer


def train(name):
    torch.manual_seed(RANK)
    env = Logged(Noise())
    env.generator.manual_seed(RANK)
    experiment = {"directory": str(FOLDER / f"files-{RANK}"), "checkpoint_interval": 8}
    cfg = {"experiment": experiment | {"write_interval": 8}, "learning_rate": 0.02}
    if name == "ppo":
        kind, size, models = PPO_RNN, 8, {"value": value(env)}
        cfg |= SCALERS | {"rollouts": 8, "mini_batches": 2, "learning_epochs": 3}
        cfg |= {"kl_threshold": 0.02, "learning_rate_scheduler": KLAdaptiveLR}
    else:
        kind, size, models = SAC_RNN, 32, critics(env)
        cfg |= scaler("observation", 3) | {"batch_size": 4, "learning_starts": 16}
    models["policy"] = policy(env)
    agent = make_agent(kind, env, models, size, cfg)
    with mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as reduce:
        trainer(env, agent, 24).train()
    agent.save(FOLDER / f"{name}-{RANK}.pt")
    return {"all_reduces": reduce.call_count, "observations": env.logged("observations")}


found = {name: train(name) for name in ("ppo", "sac")}
torch.save(found, FOLDER / f"found-{RANK}.pt")
torch.distributed.destroy_process_group()

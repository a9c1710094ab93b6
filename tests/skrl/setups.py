"""Agents and trainers for the tests."""

from skrl.memories.torch import RandomMemory
from skrl.resources.noises.torch import GaussianNoise, OrnsteinUhlenbeckNoise
from skrl.resources.preprocessors.torch import RunningStandardScaler
from skrl.trainers.torch import SequentialTrainer

from fastrnn.skrl import DDPG_RNN, PPO_RNN, SAC_RNN, TD3_RNN
from tests.skrl.environments import DEVICE
from tests.skrl.sample_models import actors, critics, policy, value
from tests.skrl.versions import V1, configuration, spaces


def scaler(name, size, device=DEVICE):
    options = {"size": size, "device": device}
    return {f"{name}_preprocessor": RunningStandardScaler, f"{name}_preprocessor_kwargs": options}


SCALERS = scaler("observation", 3) | scaler("value", 1)


def make_agent(kind, env, models, memory_size, cfg, **keywords):
    memory = RandomMemory(memory_size=memory_size, num_envs=env.num_envs, device=DEVICE)
    cfg = configuration({"experiment": {"write_interval": 0, "checkpoint_interval": 0}} | cfg)
    return kind(models=models, memory=memory, cfg=cfg, **spaces(env), **keywords)


def ppo(env, models=None, kind=PPO_RNN, memory_size=None, **cfg):
    models = models or {"policy": policy(env), "value": value(env)}
    cfg = {"rollouts": 8, "mini_batches": 2} | cfg
    return make_agent(kind, env, models, memory_size or cfg["rollouts"], cfg)


def frozen_ppo(env, models=None, kind=PPO_RNN, **cfg):
    """Learns nothing, and skips its step wherever the ratio is not 1: `steps` counts the others."""
    agent = ppo(env, models, kind, kl_threshold=1e-7, learning_rate=0.0, learning_epochs=1, **cfg)
    agent.steps = []
    agent.optimizer.register_step_post_hook(lambda *_: agent.steps.append(1))
    return agent


def sac(env, models=None, kind=SAC_RNN, memory_size=32, keywords=None, **cfg):
    models = models or {"policy": policy(env)} | critics(env)
    cfg = {"batch_size": 4, "learning_starts": 8} | cfg
    return make_agent(kind, env, models, memory_size, cfg, **keywords or {})


def noises(name, device=DEVICE):
    """For TD3 and DDPG, with one kind of noise each."""
    gaussian = GaussianNoise, {"mean": 0, "std": 0.3, "device": device}
    walk = OrnsteinUhlenbeckNoise, {"theta": 0.1, "sigma": 0.2, "base_scale": 1, "device": device}
    chosen = {
        "td3": {"exploration_noise": gaussian, "smooth_regularization_noise": gaussian},
        "ddpg": {"exploration_noise": walk},
    }
    cfg = {}
    for key, (kind, options) in chosen.get(name, {}).items():
        cfg |= {key: kind(**options)} if V1 else {key: kind, f"{key}_kwargs": options}
    if V1 and cfg:
        scales = {"initial_scale": 1, "final_scale": 1, "timesteps": None}
        cfg["exploration"] = {"noise": cfg.pop("exploration_noise"), **scales}
    return cfg


def td3(env, models=None, kind=TD3_RNN, noisy=True, **cfg):
    models = models or actors(env) | critics(env)
    return sac(env, models, kind, **(noises("td3") if noisy else {}) | cfg)


def ddpg(env, models=None, kind=DDPG_RNN, noisy=True, **cfg):
    models = models or actors(env) | critics(env, ["critic"])
    return sac(env, models, kind, **(noises("ddpg") if noisy else {}) | cfg)


def trainer(env, agent, timesteps, kind=SequentialTrainer):
    cfg = {"headless": True, "disable_progressbar": True, "close_environment_at_exit": False}
    return kind(env=env, agents=agent, cfg={"timesteps": timesteps, **cfg})


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def train_and_expect_change(env, agent, timesteps):
    """Every weight of every model moves, and stays finite."""
    run = trainer(env, agent, timesteps)
    before = {role: weights(model) for role, model in agent.models.items()}
    run.train()
    for role, model in agent.models.items():
        for name, weight in model.named_parameters():
            assert weight.isfinite().all(), (role, name)
            assert not weight.equal(before[role][name]), (role, name)

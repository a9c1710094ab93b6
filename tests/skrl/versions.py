"""The tests' own knowledge of skrl's two versions. `make test` runs them under each."""

import importlib

import pytest
import skrl

import fastrnn.skrl

V1 = skrl.__version__.startswith("1.")
OBSERVATIONS = "states" if V1 else "observations"
OBSERVATION_SCALER = "state_preprocessor" if V1 else "observation_preprocessor"
needs_v2 = pytest.mark.skipif(V1, reason="needs skrl 2")


def stock(name):
    return getattr(importlib.import_module(f"skrl.agents.torch.{name}"), f"{name.upper()}_RNN")


def ours_and_stock(name, faulty=(1, 2), raises=AssertionError):
    """Runs a test with our agent as `kind`. It must fail with skrl's, in the `faulty` versions."""
    kinds = [pytest.param(getattr(fastrnn.skrl, f"{name.upper()}_RNN"), id="ours")]
    if (1 if V1 else 2) in faulty:
        fails = pytest.mark.xfail(strict=True, raises=raises)
        kinds.append(pytest.param(stock(name), id="stock", marks=fails))
    return pytest.mark.parametrize("kind", kinds)


def spaces(env):
    names = ("observation_space", "action_space", "device", *([] if V1 else ["state_space"]))
    return {name: getattr(env, name) for name in names}


def gaussian(mean, log_std, outputs):
    return (mean, log_std, outputs) if V1 else (mean, {"log_std": log_std, **outputs})


def acted(actions, log_prob, outputs):
    return (actions, log_prob, outputs) if V1 else (actions, {"log_prob": log_prob, **outputs})


def log_prob_of(returned):
    return returned[1] if V1 else returned[1]["log_prob"]


def configuration(cfg):
    """From skrl 2's keys."""
    if not V1:
        return cfg
    cfg = {key.replace("observation_pre", "state_pre").replace("gae_", ""): cfg[key] for key in cfg}
    rates = [f"{part}_learning_rate" for part in ("actor", "critic", "entropy")]
    return cfg | dict.fromkeys(rates, cfg.get("learning_rate", 1e-3))


def act(agent, observations, timestep=0):
    """The actions, and the other outputs."""
    returned = agent.act(observations, *([] if V1 else [None]), timestep=timestep, timesteps=0)
    return returned[0], returned[-1]


def evaluating(agent):
    agent.init()
    set_training(agent, False)
    return agent


def training(agent):
    agent.init()
    set_training(agent, True)
    return agent


def set_training(agent, mode):
    agent.set_running_mode("train" if mode else "eval") if V1 else agent.enable_training_mode(mode)


def interact(env, agent, timesteps, observations=None):
    """A user's own loop, which can be taken up again with the observations that it returns."""
    observations = env.reset()[0] if observations is None else observations
    for timestep in timesteps:
        clock, states = {"timestep": timestep, "timesteps": 1000}, [] if V1 else [None]
        agent.pre_interaction(**clock)
        actions = agent.act(observations, *states, **clock)[0]
        following, rewards, terminated, truncated, infos = env.step(actions)
        step = {"states": None, "next_states": None, "actions": actions, "rewards": rewards}
        step |= {OBSERVATIONS: observations, f"next_{OBSERVATIONS}": following, "infos": infos}
        agent.record_transition(**step, terminated=terminated, truncated=truncated, **clock)
        agent.post_interaction(**clock)
        observations = following
    return observations

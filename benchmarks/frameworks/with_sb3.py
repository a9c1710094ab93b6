"""sb3-contrib's RecurrentPPO on CartPole, with its defaults but for the sizes."""

import sb3_contrib
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

import fastrnn.sb3
from benchmarks.frameworks.setups import Session, Sizes, parameters


def session(sizes: Sizes, ours: bool, device: str, folder: str) -> Session:
    model = (fastrnn.sb3 if ours else sb3_contrib).RecurrentPPO(
        "MlpLstmPolicy",
        make_vec_env("CartPole-v1", sizes.environments),
        n_steps=sizes.steps,
        n_epochs=sizes.epochs,
        policy_kwargs={"lstm_hidden_size": sizes.hidden},
        seed=0,
        device=device,
    )
    model.set_logger(Logger(None, []))
    _, callback = model._setup_learn(10**9)
    return Session(
        lambda: model.collect_rollouts(model.env, callback, model.rollout_buffer, sizes.steps),
        model.train,
        lambda: parameters(policy=model.policy),
    )

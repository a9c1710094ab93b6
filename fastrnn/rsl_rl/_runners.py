"""The runners, which put fastrnn's layers into whatever algorithm they are given."""

from typing import Any

from fastrnn._rl.adapters import insert_base
from fastrnn.rsl_rl import _models, _versions
from fastrnn.rsl_rl._distillation import Distillation
from fastrnn.rsl_rl._ppo import PPO


class OnPolicyRunner(_versions.OnPolicyRunner):
    """rsl_rl's runner, with fastrnn's layers in the algorithm that its configuration names.

    It takes the arguments of rsl_rl's class, on rsl_rl 2.3 to 6. `train_cfg["algorithm"]` may also
    have the key `cuda_graph`, which is described under `PPO`.

    Example:
        >>> from fastrnn.rsl_rl import OnPolicyRunner
        >>> runner = OnPolicyRunner(env, train_cfg)
        >>> runner.learn(1)
    """

    def __init__(self, env: Any, train_cfg: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        settings = train_cfg.get("algorithm", {})
        name = settings.get("class_name")
        if isinstance(name, str) and not _versions.RESOLVES_MODULES:
            settings["class_name"] = name.removeprefix("fastrnn.rsl_rl:")
        # rsl_rl passes each key to the algorithm's constructor, which may not know this one.
        self._own_settings = {key: settings.pop(key) for key in {"cuda_graph"} & set(settings)}
        try:
            super().__init__(env, train_cfg, *args, **kwargs)
        finally:
            settings.update(self._own_settings)

    def __setattr__(self, name: str, value: Any) -> None:
        """Adapts the algorithm when it is assigned, even by a subclass or after construction."""
        if name == "alg" and value is not None:
            _serve(value, **getattr(self, "_own_settings", {}))
        super().__setattr__(name, value)


class DistillationRunner(OnPolicyRunner, _versions.DistillationRunner):
    """rsl_rl's runner for distillation, with fastrnn's layers in its algorithm.

    It takes the arguments of rsl_rl's class. As there, load a teacher before you call `learn`.

    Example:
        >>> from fastrnn.rsl_rl import DistillationRunner
        >>> runner = DistillationRunner(env, distillation_cfg)
    """


def _serve(algorithm: Any, **settings: Any) -> None:
    for ours in (PPO, Distillation):
        if isinstance(algorithm, ours.__bases__):
            insert_base(algorithm, ours)
            if ours is PPO and (settings or "_graphed_update" not in vars(algorithm)):
                algorithm._use_graphs(settings.get("cuda_graph", "auto"))
            return algorithm._serve()  # type: ignore[no-any-return]
    _models.serve_memories(algorithm)

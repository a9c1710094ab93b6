"""All that differs between rsl_rl's versions.

| from | models | a minibatch |
|---|---|---|
| 2.3 | one `policy`, with a `Memory` for each role | a tuple, with the critic's observations |
| 3 | the same | a tuple, with one TensorDict of observations |
| 4 | one for each role, with an `RNN` | the same |
| 5 | the same | a `Batch` |
"""

import importlib.metadata
import inspect
import re
from typing import Any

from torch import Tensor

from fastrnn._rl.adapters import uncompiled

try:
    import rsl_rl
except ImportError as error:
    raise ImportError(
        "fastrnn.rsl_rl needs rsl_rl: install fastrnn with its [rsl-rl] extra"
    ) from error
try:
    _found = importlib.metadata.version("rsl-rl-lib")
except importlib.metadata.PackageNotFoundError:  # before 2.1 it had another name
    _found = "an rsl_rl that is not installed as rsl-rl-lib"
_VERSION = tuple(int(number) for number in re.findall(r"\d+", _found)[:3])
if not (2, 3) <= _VERSION < (7,):
    raise ImportError(
        f"expected rsl-rl-lib from 2.3 to 6.x for fastrnn.rsl_rl, found {_found}: install one of "
        "those, or go back to rsl_rl's own runner and algorithm"
    )

import rsl_rl.algorithms  # noqa: E402, since a version that is not served may lack these
import rsl_rl.runners  # noqa: E402
import rsl_rl.storage  # noqa: E402

PPO, Distillation = rsl_rl.algorithms.PPO, rsl_rl.algorithms.Distillation
RolloutStorage = rsl_rl.storage.RolloutStorage
OnPolicyRunner = rsl_rl.runners.OnPolicyRunner
DistillationRunner = rsl_rl.runners.DistillationRunner if _VERSION >= (3,) else OnPolicyRunner
Memory = rsl_rl.modules.RNN if _VERSION >= (4,) else rsl_rl.networks.Memory

# "hidden_states" or "hidden_state": the models' keyword, and the memory's attribute.
STATE = list(inspect.signature(Memory.forward).parameters)[3]
SAVED_STATES = f"saved_{STATE}_a", f"saved_{STATE}_c"  # the storage's, of actor and critic
RESOLVES_MODULES = _VERSION >= (3, 3)  # in a `class_name`, which before went to `eval`
HAS_OUR_STEP = _VERSION >= (5,)  # whose loss `_loss.py` restates
ENTROPY_SIGN = -1 if _VERSION >= (6,) else 1  # in the logged losses
RND_LEARNS_PADDING = _VERSION < (6,)
DROPS_SPARE_ROWS = _VERSION < (5, 5, 2)  # the environments that do not fill a minibatch


def minibatch(storage: Any, rows: slice, states: Any, masks: Tensor | None) -> Any:
    """Returns some environments' steps, in the form that this version's update expects."""
    names = "observations", "actions", "values", "advantages", "returns", "actions_log_prob"
    observations, *steps = (getattr(storage, name)[:, rows] for name in names)
    if _VERSION >= (5,):
        distribution = tuple(part[:, rows] for part in storage.distribution_params)
        return RolloutStorage.Batch(observations, *steps, distribution, states, masks)
    rest = *steps, storage.mu[:, rows], storage.sigma[:, rows], states, masks
    if _VERSION >= (3,):
        return observations, *rest
    privileged = storage.privileged_observations
    return observations, observations if privileged is None else privileged[:, rows], *rest, None


def evaluate(ppo: Any, batch: Any) -> list[Tensor]:
    """Runs the models on a minibatch. Returns log-probabilities, values and the stored steps."""
    if _VERSION >= (5,):
        fields = dict(vars(batch))
        seen = privileged = fields.pop("observations")
        states, masks = fields.pop("hidden_states"), fields.pop("masks")
        steps = [field for field in fields.values() if isinstance(field, Tensor)]
    elif _VERSION >= (3,):
        seen, *steps, states, masks = batch
        privileged = seen
    else:
        seen, privileged, *steps, states, masks, _ = batch
    of_actor, of_critic = ({"masks": masks, STATE: state} for state in states)
    if _VERSION >= (4,):
        actor, critic = uncompiled(ppo.actor), uncompiled(ppo.critic)
        actor(seen, **of_actor, stochastic_output=True)
        return [actor.get_output_log_prob(steps[0]), critic(privileged, **of_critic), *steps]
    ppo.policy.act(seen, **of_actor)
    log_probabilities = ppo.policy.get_actions_log_prob(steps[0])
    return [log_probabilities, ppo.policy.evaluate(privileged, **of_critic), *steps]


def imitate(distillation: Any, batch: Any) -> Tensor:
    """Runs the student on one batch and then resets it, as rsl_rl does. Returns its actions."""
    seen, done = (batch.observations, batch.dones) if _VERSION >= (5,) else (batch[0], batch[-1])
    model = student(distillation)
    actions: Tensor = model(seen) if _VERSION >= (4,) else model.act_inference(seen)
    model.reset(done.view(-1))
    (model.detach_hidden_state if _VERSION >= (4,) else model.detach_hidden_states)(done.view(-1))
    return actions


def student(distillation: Any) -> Any:
    return uncompiled(distillation.student) if _VERSION >= (4,) else distillation.policy


def losses(result: Any) -> Any:
    """Returns the dict of losses from an update's result."""
    return result[0] if _VERSION >= (6,) else result

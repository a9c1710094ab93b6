"""Lists the agents that YAML can name, and checks its `agent` section."""

from typing import Any, NamedTuple

from skrl.resources.noises.torch import GaussianNoise, OrnsteinUhlenbeckNoise
from skrl.resources.preprocessors.torch import RunningStandardScaler
from skrl.resources.schedulers.torch import KLAdaptiveLR
from torch.optim import lr_scheduler

from fastrnn.skrl._agents.ddpg import DDPG_RNN
from fastrnn.skrl._agents.ppo import PPO_RNN
from fastrnn.skrl._agents.sac import SAC_RNN
from fastrnn.skrl._agents.td3 import TD3_RNN
from fastrnn.skrl._compat import runner as version
from fastrnn.skrl._runner import values
from fastrnn.skrl._runner.values import Range, invalid


class Agent(NamedTuple):
    implementation: type
    roles: tuple[str, ...]  # the policy first
    keywords: dict[str, Any]  # those that its constructor adds to skrl's, with a value of each kind
    rates: int  # one for each optimizer
    on_policy: bool = False  # which needs a stochastic policy, and alone takes discrete actions


_ANY = {"cuda_graph": "auto"}
_OFF_POLICY = _ANY | {"time_limit_bootstrap": True, "burn_in": 0}
_NOISY = _OFF_POLICY | {"relative_noise": False}
_TWIN_CRITICS = ("critic_1", "critic_2", "target_critic_1", "target_critic_2")
AGENTS = {
    "PPO": Agent(PPO_RNN, ("policy", "value"), _ANY, 1, on_policy=True),
    "SAC": Agent(SAC_RNN, ("policy", *_TWIN_CRITICS), _OFF_POLICY, 3),
    "TD3": Agent(TD3_RNN, ("policy", "target_policy", *_TWIN_CRITICS), _NOISY, 2),
    "DDPG": Agent(DDPG_RNN, ("policy", "target_policy", "critic", "target_critic"), _NOISY, 2),
}
_OFF_POLICY_SEQUENCE_LENGTH = 16

_SCHEDULERS = (
    KLAdaptiveLR,
    lr_scheduler.CosineAnnealingLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
    lr_scheduler.ExponentialLR,
    lr_scheduler.LinearLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.PolynomialLR,
    lr_scheduler.StepLR,
)
_SCALED = ("observation", "state", "shared_state", "value")
_NOISES = ("noise", "exploration_noise", "smooth_regularization_noise")
# The classes that a key can name. Their arguments are under `<key>_kwargs`.
_COMPONENTS: dict[str, tuple[type, ...]] = {
    "learning_rate_scheduler": _SCHEDULERS,
    **{f"{name}_preprocessor": (RunningStandardScaler,) for name in _SCALED},
    **dict.fromkeys(_NOISES, (GaussianNoise, OrnsteinUhlenbeckNoise)),
}
_COUNT, _POSITIVE = Range(1, 10**6, whole=True), Range(0, 10**9)
_FINITE = Range(-(10**9), 10**9)  # an infinite factor would make every gradient step a skipped one
_RANGES = {
    **dict.fromkeys(("rollouts", "sequence_length", "learning_epochs", "mini_batches"), _COUNT),
    **dict.fromkeys(("gradient_steps", "batch_size", "policy_delay"), _COUNT),
    **dict.fromkeys(("discount_factor", "lambda", "gae_lambda", "polyak"), values.SHARE),
    **dict.fromkeys(("learning_rate", *version.RATES), values.SHARE),
    **dict.fromkeys(("ratio_clip", "smooth_regularization_clip"), Range(0)),
    **dict.fromkeys(("value_loss_scale", "initial_entropy_value"), _POSITIVE),
    **dict.fromkeys(("entropy_loss_scale", "rewards_shaper_scale", "target_entropy"), _FINITE),
    "burn_in": _COUNT._replace(least=0),
}
_INNER_RANGES = {
    "experiment": {"write_interval": Range(), "checkpoint_interval": Range()},
    "exploration": {"timesteps": Range(0, whole=True)},
}
_NOISE_RANGES = {"std": _POSITIVE, "sigma": _POSITIVE}
_NOISE_RANGES |= dict.fromkeys(("mean", "theta", "base_scale"), _FINITE)
_SUPPLIED = ("size", "device")  # arguments that the Runner sets, whatever the file says


class AgentSection(NamedTuple):
    name: str  # in `AGENTS`
    for_skrl: dict[str, Any]
    sequence_length: int
    keywords: dict[str, Any]  # for the constructor


def names_ours(section: Any) -> bool:
    name = str(section.get("class") if isinstance(section, dict) else None).strip().upper()
    return name.endswith("_RNN") and name.removesuffix("_RNN") in AGENTS


def keys(name: str) -> dict[str, Any]:
    """Returns the keys that an agent's section may hold, with their defaults."""
    own = {"class": None, "rewards_shaper_scale": 1.0, "sequence_length": 1}
    return version.agent_defaults(name) | AGENTS[name].keywords | own


def name_in(section: Any, advice: str = "") -> str:
    """Returns the key in `AGENTS` of a section's class."""
    given = values.mapping("agent", section).get("class")
    names = [name + suffix for name in AGENTS for suffix in ("", "_RNN")]
    return values.choice("agent.class", given, names, advice).removesuffix("_RNN")


def read(section: Any) -> AgentSection:
    advice = "for any other of skrl's agents, remove the recurrent layers, which it cannot train"
    name = name_in(section, advice)
    defaults, optional = keys(name), ("rewards_shaper_scale", "exploration_scheduler")
    found = {key: item for key, item in section.items() if item is not None or key not in optional}
    rates = found.pop("learning_rate") if isinstance(found.get("learning_rate"), list) else None
    found = values.section("agent", found, defaults, **_RANGES) | {"class": name}
    if rates is not None:
        if len(rates) < AGENTS[name].rates - (found.get("learn_entropy") is False):
            raise invalid("agent.learning_rate", f"one rate, or {AGENTS[name].rates}", rates)
        found["learning_rate"] = [
            values.read("agent.learning_rate", x, 0.0, values.SHARE) for x in rates
        ]
    for key in found.keys() & _INNER_RANGES:
        given = values.section(f"agent.{key}", found[key], defaults[key], **_INNER_RANGES[key])
        found[key] = defaults[key] | given
    if (source := found.get("exploration_scheduler")) is not None:
        first = found.get("random_timesteps", 0)  # where the noise begins
        scale = f"(lambda timestep, timesteps: ({source}))({first}, {first + 1000})"
        expected = "an expression of timestep and timesteps that gives a number"
        _try("agent.exploration_scheduler", expected, source, f"float({scale} * 1.0)")
    _resolve_components("agent", found)
    _resolve_components("agent.exploration", found.get("exploration", {}))
    if found.get("rewards_shaper") is not None and not callable(shaper := found["rewards_shaper"]):
        raise invalid("agent.rewards_shaper", "a function", shaper, "use rewards_shaper_scale")
    if len({found[key] for key in ("lambda", "gae_lambda") if key in found}) > 1:
        expected = f"the same as agent.lambda, {found['lambda']}"
        raise invalid("agent.gae_lambda", expected, found["gae_lambda"], "remove one of them")

    if "rollouts" in defaults:
        found.setdefault("rollouts", defaults["rollouts"])
    length = found.pop("sequence_length", found.get("rollouts", _OFF_POLICY_SEQUENCE_LENGTH))
    keywords = {key: found.pop(key) for key in AGENTS[name].keywords if key in found}
    return AgentSection(name, version.in_own_keys(name, found), length, keywords)


def _resolve_components(where: str, section: dict[str, Any]) -> None:
    """Replaces each class's name by the class. An expression with a call is left to skrl."""
    for key, kinds in _COMPONENTS.items():
        value, arguments = section.get(key), section.pop(f"{key}_kwargs", None) or {}
        if not value:
            continue
        for_each_optimizer = isinstance(arguments, list) and kinds is _SCHEDULERS
        each = value if isinstance(value, list) and kinds is _SCHEDULERS else [value]
        if isinstance(value, str) and "(" in value:
            _try(f"{where}.{key}", "a class's name, or an expression that runs", value, value)
        elif not all(x is None or callable(x) for x in each) and "(" not in str(value):
            classes = {kind.__name__: kind for kind in kinds}
            section[key] = classes[values.choice(f"{where}.{key}", value, classes)]
            defaults = values.keywords(section[key], without=("optimizer",))
            defaults |= {name: None for name in _SUPPLIED if name in defaults}
            if not for_each_optimizer:
                arguments = values.section(
                    f"{where}.{key}_kwargs", arguments, defaults, **_NOISE_RANGES
                )
        section[f"{key}_kwargs"] = arguments


def _try(where: str, expected: str, given: Any, source: str) -> None:
    """Runs an expression ahead of skrl, which would fail without naming its key."""
    try:
        version.evaluated(source)
    except Exception as error:
        raise invalid(where, expected, given, f"{type(error).__name__}: {error}") from error

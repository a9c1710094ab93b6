"""What all agents share: acting, recording, and the states in between."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from skrl import config
from torch import Tensor

from fastrnn._rl import sigterm
from fastrnn._rl.graphs import CudaGraph, Graphs
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.optimizers import OptimizerSteps, updating
from fastrnn._rl.statistics import Episodes
from fastrnn.skrl._agents import nonfinite, scalers, settings
from fastrnn.skrl._agents.checkpoints import Checkpoints
from fastrnn.skrl._agents.exploration import RandomActions
from fastrnn.skrl._agents.statistics import Statistics
from fastrnn.skrl._compat import api
from fastrnn.skrl._compat.hooks import Inputs, Observed, Result, Transition
from fastrnn.skrl._models import calls
from fastrnn.skrl._models.states import States

Report = TypeVar("Report")
StatesByRole = dict[str, list[Tensor]]

_LARGEST_HEAP_BLOCK = 31 << 20  # bytes; glibc learns nothing from one of 32 MiB or more


class _Paused(NamedTuple):
    """Where training stood when evaluation began."""

    rows: int
    states: StatesByRole
    episodes: Episodes | None
    acted: dict[str, Tensor] | None
    timestep: int


class RecurrentAgent(Checkpoints, Statistics, api.Adapter):
    """Comes before skrl's agent among the bases, whose constructor makes the optimizers."""

    _ACTING: tuple[str, ...]  # the roles whose states advance at each step
    _states: States | None = None
    _paused: _Paused | None = None

    def __init__(self, *args: Any, cuda_graph: CudaGraph = "auto", **kwargs: Any) -> None:
        if cuda_graph not in ("auto", True, False):
            raise ValueError(
                f"expected cuda_graph to be 'auto', True or False, found {cuda_graph!r}"
            )
        super().__init__(*args, **kwargs)
        self._graphs = Graphs(cuda_graph, self.device)
        self._optimizer_steps = OptimizerSteps(self.device, config.torch.world_size)
        self._nonfinite, self._random_actions = nonfinite.Warnings(), RandomActions()
        self._add_extras_to_checkpoints()

    def reset_states(self, done: Tensor | None = None) -> None:
        """Forgets the rows where `done` is non-zero, or all of them.

        Recording a transition does this by itself; it is for loops that record nothing.
        """
        states = self._started()
        if done is None:
            done = torch.ones(states.rows, dtype=torch.bool)
        done, rows = torch.as_tensor(done, device=self.device), states.rows
        if done.shape not in ((rows,), (rows, 1)):
            raise ValueError(
                f"expected done of shape {[rows]} or {[rows, 1]}, found {list(done.shape)}"
            )
        done = done.reshape(rows, 1) != 0
        states.reset(done)
        if not self._paused and self._last_stored is not None and rows == self.memory.num_envs:
            # A replay has to forget at the same place.
            self.memory.tensors["truncated"][self._last_stored] |= done.to(self.memory.device)

    # What the two bases fill in.

    def _why_untrainable(self, rows: int) -> str | None:
        raise NotImplementedError

    def _also_to_store(self, inputs: Inputs, states: States, acted: dict[str, Inputs]) -> Inputs:
        """Runs straight after the policy. It adds the outputs of any other role to `acted`."""
        return {}

    def _explore(self, actions: Tensor, timestep: int, timesteps: int) -> Tensor:
        return actions

    def _before_storing(self, sample: dict[str, Tensor]) -> None:
        raise NotImplementedError

    def _update_weights(self) -> None:
        raise NotImplementedError

    # Starting, and switching between training and evaluation.

    def _started(self) -> States:
        if self._states is None:
            raise RuntimeError(
                "call agent.init() first, or give the agent to a trainer, which does"
            )
        return self._states

    def _start(self) -> None:
        if self._states is not None:  # another trainer had this agent before
            self._resume()
            self._end_episodes()
        models = {role: model for role, model in self.models.items() if model is not None}
        for model in models.values():
            model.eval()
        self._length = calls.sequence_length(models)
        acting = {role: models[role] for role in self._ACTING if role in models}
        self._states = States(acting, 1 if self.memory is None else self.memory.num_envs)
        # Isaac Lab's exporter reads these two, and sets the states.
        self._rnn, self._rnn_initial_states = bool(self._states.owners), self._states.live
        self._acted: dict[str, Tensor] | None = None
        self._following: Observed = {}  # what the last stored step led to
        self._last_stored: int | None = None
        self._timestep, self._resumed = 0, False
        if self.device.type == "cpu":
            # glibc hands free memory back to the system above twice the largest block yet freed, so
            # each gradient step would fault its pages in anew. This one is never touched.
            torch.empty(_LARGEST_HEAP_BLOCK, dtype=torch.uint8, device="cpu")
        if self.memory is not None:
            spaces = {name: getattr(self, space) for name, (space, _) in api.SEEN.items()}
            self._allocate(**spaces, actions=self.action_space, rewards=1)
            self._allocate(torch.bool, terminated=1, truncated=1)

    def _allocate(self, dtype: torch.dtype = torch.float32, **sizes: Any) -> None:
        for name, size in sizes.items():
            if size is not None and name not in self.memory.tensors:
                shaped = isinstance(size, torch.Size)
                self.memory.create_tensor(name=name, size=size, dtype=dtype, keep_dimensions=shaped)

    def _switch_mode(self) -> None:
        """Evaluation starts from zero states, and leaves training where it stood."""
        if (states := self._states) is None:
            return
        if self.training and self._paused:
            self._resume()
        elif not self.training and self._following:
            self._following = {name: x.clone() for name, x in self._following.items()}
            self._paused = _Paused(
                states.rows, states.own(), self._episodes, self._acted, self._timestep
            )
            self._episodes = self._acted = None
            states.restart(states.rows)
        else:
            self._end_episodes()

    def _resume(self) -> None:
        if self._paused:
            rows, own, self._episodes, self._acted, self._timestep = self._paused
            self._started().restart(rows)
            self._started().take(own)
            self._paused, self._resumed = None, self._acted is None

    def _end_episodes(self, done: Tensor | None = None) -> None:
        if done is None:
            done = torch.ones(self._started().rows, 1, dtype=torch.bool, device=self.device)
        self._acted, self._resumed = None, False
        self._abandon_episodes(done)
        self.reset_states(done)

    # A step.

    def _before_step(self, timestep: int) -> None:
        if timestep == 0 and self._timestep != 0:
            self._end_episodes()  # a trainer has begun another run, and reset the environment
        self._timestep = timestep

    @torch.no_grad()
    def _act(self, observed: Observed, timestep: int, timesteps: int) -> Result:
        observed = _in_float32(observed)
        states, observations = self._started(), observed[api.OBSERVATIONS]
        if states.rows != (rows := len(observations)):
            self._end_episodes()
            states.restart(rows)
        if self._resumed:  # an episode goes on, unless evaluation has stepped its environment
            moved = observations != self._following[api.OBSERVATIONS]
            self._end_episodes(moved.reshape(rows, -1).any(1, keepdim=True))
        # An agent of skrl 1.4 is in training until told otherwise, even one that can only play.
        training = self.training and not self._why_untrainable(rows)
        exploring, chosen = training and timesteps, {}  # loops that play give 0 of 0 timesteps
        if exploring and timestep < self._common.random_timesteps:
            # The policy still runs, so that its state is right when it takes over.
            chosen["taken_actions"] = self._random_actions(self.policy, self._scaled(observed))
        actions, outputs, to_store, after = self._graphs.call(
            "acting", self._acting_conditions, self._step, observed, chosen, states.own(), training
        )
        if training:
            self._acted = to_store | states.to_store()
        states.take(after)
        if exploring and not chosen:
            actions = self._explore(actions, timestep, timesteps)
        return chosen.get("taken_actions", actions), outputs

    def _step(
        self, observed: Observed, chosen: Inputs, before: StatesByRole, training: bool
    ) -> tuple[Tensor, Inputs, dict[str, Tensor], StatesByRole]:
        """The policy's results, what to store, and the new states. It changes nothing."""
        to_store = {}
        if training:  # copies too, since an environment may overwrite its observations
            observed, to_store[nonfinite.KEY] = nonfinite.zeroed(observed)
        states, inputs = self._started().holding(before), self._model_inputs(observed)
        with self._autocast():
            actions, outputs = calls.act(
                self.policy, inputs | chosen | states.inputs("policy"), "policy"
            )
        acted = {"policy": outputs}
        if training:
            to_store |= observed | self._also_to_store(inputs, states, acted)
        states.advance(acted)
        return actions, outputs, to_store, states.own()

    def _record(self, step: Transition) -> None:
        done = step.terminated.logical_or(step.truncated)
        self._track_step(step.rewards, done)
        if self.training:
            if (sample := self._acted) is None:
                cause = self._why_untrainable(len(step.rewards))
                raise ValueError(cause or "expected a call of act() before record_transition()")
            rewards = step.rewards
            if shaper := self._common.rewards_shaper:
                rewards = shaper(rewards, step.timestep, step.timesteps)
            sample["rewards"] = self._nonfinite.mark(rewards, sample, step.timestep)
            sample.update(
                actions=step.actions, terminated=step.terminated, truncated=step.truncated
            )
            if self._last_stored is None and self.checkpoint_interval > 0:
                sigterm.save_first(self._write_last_checkpoint)
            self._acted, self._following = None, _in_float32(step.following)
            self._before_storing(sample)
            self._last_stored = self.memory.memory_index
            for memory in (self.memory, *getattr(self, "secondary_memories", ())):
                memory.add_samples(**sample)
        self._started().reset(done)

    def _write_last_checkpoint(self) -> None:
        self.write_checkpoint(self._timestep + 1, self._timestep + 1)

    # An update.

    def _learn(self) -> None:
        self._schedules.check_loaded_rates()
        self._update_weights()
        scalers.pool(self._scalers(), config.torch.world_size)
        if self._optimizer_steps.skipped.peek() and self._nonfinite.is_new("gradients"):
            warnings.warn(nonfinite.SKIPPED_STEP.format(self._timestep), stacklevel=2)

    def _graphed(self, name: str, step: Callable[..., Report]) -> Callable[..., Report]:
        """`step`, which takes one gradient step, as a graph if it can be. Good for one update."""
        optimizers, steps = list(self._schedules.optimizers().values()), self._optimizer_steps
        steps.adopt(optimizers)

        # Between two replays only schedulers run, so the models need no second look.
        @functools.cache
        def lasting_conditions() -> Conditions:
            held = self._training_conditions(*self.models)
            held.add_tensors("an optimizer's state", steps.tensors(optimizers))
            return held

        def conditions() -> Conditions:
            return Conditions(lasting_conditions() + steps.settings(optimizers))

        def eager_step(*arguments: Any) -> Report:
            lasting_conditions.cache_clear()
            with torch.enable_grad(), updating(self.scaler):
                return step(*arguments)

        def graphed_step(*arguments: Any) -> Report:
            steps.send_rates()
            with sigterm.postponed():
                return self._graphs.call(name, conditions, eager_step, *arguments)

        return graphed_step

    def _acting_conditions(self) -> Conditions:
        return self._conditions(*self._ACTING)

    def _training_conditions(self, *roles: str) -> Conditions:
        held = self._conditions(*roles)
        held.add_tensors("the memory", self.memory.tensors_view.values())
        return held

    def _conditions(self, *roles: str) -> Conditions:
        held = Conditions([("mixed_precision", self._common.mixed_precision)])
        held.add_modules([*map(self.models.get, roles), *self._scalers()])
        return held

    # The memory, the scalers and the settings.

    def _stored(self, name: str, positions: Tensor | slice) -> Tensor:
        """The transitions at `positions` of the flat memory."""
        flat: Tensor = self.memory.tensors_view[name]
        return flat[positions] if isinstance(positions, slice) else flat.index_select(0, positions)

    def _stored_observed(self, positions: Tensor | slice) -> Observed:
        names = [name for name in api.SEEN if name in self.memory.tensors]
        return {name: self._stored(name, positions) for name in names}

    def _model_inputs(self, observed: Observed) -> Inputs:
        return self._scaled(observed)

    def _scaled(self, observed: Observed, train: bool = False) -> Inputs:
        """With `train`, the scalers first take these rows into account."""
        own = {name: getattr(self, f"_{api.SEEN[name][1]}") for name in observed}
        if train:
            return {name: scalers.learn(own[name], x) for name, x in observed.items()}
        return {name: own[name](x) for name, x in observed.items()}

    def _scalers(self) -> list[Any]:
        names = (*(scaler for _, scaler in api.SEEN.values()), "value_preprocessor")
        return [getattr(self, f"_{name}", None) for name in names]

    def _autocast(self) -> torch.autocast:
        # A graph has to cast the weights again at each replay.
        return torch.autocast(self._device_type, None, self._common.mixed_precision, False)

    @property
    def _common(self) -> settings.Settings:
        return settings.read(settings.Settings, self.cfg)


def _in_float32(observed: Observed) -> Observed:
    """As the memory and the models are. MuJoCo's tasks show float64."""
    return {name: x.float() if x.dtype == torch.float64 else x for name, x in observed.items()}

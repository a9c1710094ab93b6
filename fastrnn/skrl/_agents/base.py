"""What `PPO_RNN` and `SAC_RNN` share: acting, recording, and the states in between."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastrnn._rl import ranks
from fastrnn._rl.graphs import CudaGraph, Graphs
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.optimizers import OptimizerSteps, updating
from fastrnn.skrl._agents import scalers as _scalers
from fastrnn.skrl._agents import settings as _settings
from fastrnn.skrl._agents.checkpoints import Checkpoints
from fastrnn.skrl._agents.statistics import Statistics
from fastrnn.skrl._compat import api
from fastrnn.skrl._compat.hooks import Inputs, Outcome, Result, Seen
from fastrnn.skrl._models import calls
from fastrnn.skrl._models.states import States

Report = TypeVar("Report")

_LARGEST_HEAP_BLOCK = 31 << 20  # bytes; glibc learns nothing from one of 32 MiB or more


class RecurrentAgent(Checkpoints, Statistics, api.Adapter):
    """Comes before skrl's agent among the bases, whose constructor makes the optimisers."""

    _ACTING: tuple[str, ...]  # the roles whose states advance at each step
    _OPTIMIZERS: tuple[str, ...]  # the attributes that may hold one
    _states: States | None = None

    def __init__(self, *args: Any, cuda_graph: CudaGraph = "auto", **kwargs: Any) -> None:
        if cuda_graph not in ("auto", True, False):
            raise ValueError(
                f"expected cuda_graph to be 'auto', True or False, found {cuda_graph!r}"
            )
        super().__init__(*args, **kwargs)
        self._graphs, self._optimizer_steps = Graphs(cuda_graph, self.device), OptimizerSteps()
        self._add_extras_to_checkpoints()

    def reset_states(self, done: Tensor | None = None) -> None:
        """Forgets the rows where `done` is non-zero, or all of them.

        Recording a transition does this by itself; it is for loops that record nothing.
        """
        states, memory = self._started(), self.memory
        if done is None:
            done = torch.ones(states.rows, dtype=torch.bool)
        done, rows = torch.as_tensor(done, device=self.device), states.rows
        if done.shape not in ((rows,), (rows, 1)):
            raise ValueError(
                f"expected done of shape {[rows]} or {[rows, 1]}, found {list(done.shape)}"
            )
        done = done.reshape(rows, 1) != 0
        states.reset(done)
        if memory is not None and len(memory) and rows == memory.num_envs:
            # A replay has to forget at the same place.
            memory.tensors["truncated"][memory.memory_index - 1] |= done.to(memory.device)

    def _started(self) -> States:
        if self._states is None:
            raise RuntimeError(
                "call agent.init() first, or give the agent to a trainer, which does"
            )
        return self._states

    def _start(self) -> None:
        self._restart()  # in case another trainer had this agent before
        models = {role: model for role, model in self.models.items() if model is not None}
        for model in models.values():
            model.eval()
        self._length = calls.sequence_length(models)
        acting = {role: models[role] for role in self._ACTING if role in models}
        self._states = States(acting, 1 if self.memory is None else self.memory.num_envs)
        # Isaac Lab's exporter reads these two, and sets the states.
        self._rnn, self._rnn_initial_states = bool(self._states.owners), self._states.live
        self._acted: dict[str, Tensor] | None = None
        self._timestep = 0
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

    def _restart(self) -> None:
        """A change between training and evaluation ends every episode."""
        if self._states is not None:
            self._acted = None
            self._abandon_episodes()
            self.reset_states()

    def _before_step(self, timestep: int) -> None:
        if timestep == 0 and self._timestep != 0:
            self._restart()  # a trainer has begun another run, and reset the environment
        self._timestep = timestep

    @torch.no_grad()
    def _act(self, seen: Seen, timestep: int, timesteps: int) -> Result:
        states, rows = self._started(), len(seen[api.OBSERVATIONS])
        if states.rows != rows:
            self._restart()
            states.restart(rows)
        # An agent of skrl 1.4 is in training until told otherwise, even one that can only play.
        training = self.training and not self._obstacle_to_training(rows)
        chosen = {}
        # Loops that play give 0 of 0 timesteps.
        if training and timesteps and timestep < self._common.random_timesteps:
            # The policy still runs, so that its state is right when it takes over.
            chosen["taken_actions"] = self.policy.random_act(self._scaled(seen), role="policy")[0]
        actions, outputs, also, after = self._graphs.run(
            "acting", self._acting_conditions, self._step, seen, chosen, states.own(), training
        )
        if training:
            # Copies, since an environment may overwrite its observations when it steps.
            kept = {name: tensor.clone() for name, tensor in seen.items()}
            self._acted = kept | states.to_store() | also
        states.take(after)
        return chosen.get("taken_actions", actions), outputs

    def _step(
        self, seen: Seen, chosen: Inputs, before: dict[str, list[Tensor]], training: bool
    ) -> tuple[Tensor, Inputs, dict[str, Tensor], dict[str, list[Tensor]]]:
        """The policy's results, what else to store, and the new states. It changes nothing."""
        states, inputs = self._started().holding(before), self._scaled(seen)
        with self._autocast():
            actions, outputs = calls.act(
                self.policy, inputs | chosen | states.inputs("policy"), "policy"
            )
        acted = {"policy": outputs}
        also = self._also_to_store(inputs, states, acted) if training else {}
        states.advance(acted)
        return actions, outputs, also, states.own()

    def _record(self, outcome: Outcome) -> None:
        done = outcome.terminated.logical_or(outcome.truncated)
        self._track_step(outcome.rewards, done)
        if self.training:
            if self._acted is None:
                obstacle = self._obstacle_to_training(len(outcome.rewards))
                raise ValueError(obstacle or "expected a call of act() before record_transition()")
            rewards = outcome.rewards
            if shaper := self._common.rewards_shaper:
                rewards = shaper(rewards, outcome.timestep, outcome.timesteps)
            flags = {"terminated": outcome.terminated, "truncated": outcome.truncated}
            sample = self._acted | flags | {"actions": outcome.actions, "rewards": rewards}
            self._acted = None
            self._before_storing(sample, outcome)
            for memory in (self.memory, *getattr(self, "secondary_memories", ())):
                memory.add_samples(**sample)
        self._started().reset(done)

    def _learn(self) -> None:
        self._update_weights()
        ranks.pool(self._scalers())

    def _update_weights(self) -> None:
        raise NotImplementedError

    def _obstacle_to_training(self, rows: int) -> str | None:
        raise NotImplementedError

    def _also_to_store(self, inputs: Inputs, states: States, acted: dict[str, Inputs]) -> Inputs:
        """Runs straight after the policy. It adds the outputs of any other role to `acted`."""
        return {}

    def _before_storing(self, sample: dict[str, Tensor], outcome: Outcome) -> None:
        raise NotImplementedError

    @property
    def _common(self) -> _settings.Settings:
        return _settings.read(_settings.Settings, self.cfg)

    def _stored(self, name: str, positions: Tensor | slice) -> Tensor:
        """The transitions at `positions` of the flat memory."""
        flat: Tensor = self.memory.tensors_view[name]
        return flat[positions] if isinstance(positions, slice) else flat.index_select(0, positions)

    def _stored_seen(self, positions: Tensor | slice) -> Seen:
        names = [name for name in api.SEEN if name in self.memory.tensors]
        return {name: self._stored(name, positions) for name in names}

    def _scaled(self, seen: Seen, train: bool = False) -> Inputs:
        """A model's inputs. With `train`, the scalers first take these rows into account."""
        scalers = {name: getattr(self, f"_{api.SEEN[name][1]}") for name in seen}
        if train:
            return {name: _scalers.learn(scalers[name], seen[name]) for name in seen}
        return {name: scalers[name](seen[name]) for name in seen}

    def _scalers(self) -> list[Any]:
        names = (*(scaler for _, scaler in api.SEEN.values()), "value_preprocessor")
        return [getattr(self, f"_{name}", None) for name in names]

    def _autocast(self) -> torch.autocast:
        # A graph has to cast the weights again at each replay.
        return torch.autocast(self._device_type, None, self._common.mixed_precision, False)

    def _gradient_step(self, step: Callable[..., Report]) -> Callable[..., Report]:
        """Gives `step(self, *arguments)` as a function of the arguments, good for one update."""
        optimizers = list(filter(None, map(vars(self).get, self._OPTIMIZERS)))
        steps = self._optimizer_steps
        steps.adopt(optimizers)

        # Between two replays only schedulers run, so the models need no second look.
        @functools.cache
        def lasting_conditions() -> Conditions:
            held = self._training_conditions(*self.models)
            held.add_tensors("an optimiser's state", steps.tensors(optimizers))
            return held

        def conditions() -> Conditions:
            return Conditions(lasting_conditions() + steps.settings(optimizers))

        def eager_step(*arguments: Any) -> Report:
            lasting_conditions.cache_clear()
            with torch.enable_grad(), updating(self.scaler, optimizers):
                return step(self, *arguments)

        def take(*arguments: Any) -> Report:
            steps.send_rates()
            return self._graphs.run("the update", conditions, eager_step, *arguments)

        return take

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

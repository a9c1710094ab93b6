"""Acting, recording, and the states in between."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from skrl import config
from torch import Tensor

from fastrnn._rl import sigterm
from fastrnn._rl.graphs import CudaGraph
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.statistics import Episodes
from fastrnn.skrl._agents.common import nonfinite, scalers
from fastrnn.skrl._agents.common.base import AgentBase
from fastrnn.skrl._agents.common.exploration import RandomActions, check_actions
from fastrnn.skrl._compat import api, environments
from fastrnn.skrl._compat.hooks import Inputs, Observed, Result, Transition
from fastrnn.skrl._models import calls
from fastrnn.skrl._models.actions import ScaledActions
from fastrnn.skrl._models.states import States

StatesByRole = dict[str, list[Tensor]]


class _Paused(NamedTuple):
    """Where training stood when evaluation began."""

    rows: int
    states: StatesByRole
    episodes: Episodes | None
    acted: dict[str, Tensor] | None
    timestep: int


class RecurrentAgent(AgentBase):
    _ACTING: tuple[str, ...]  # the roles whose states advance at each step
    _states: States | None = None
    _paused: _Paused | None = None

    def __init__(self, *args: Any, cuda_graph: CudaGraph = "auto", **kwargs: Any) -> None:
        super().__init__(*args, cuda_graph=cuda_graph, **kwargs)
        self._nonfinite, self._random_actions = nonfinite.Warnings(), RandomActions()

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

    def check_trainable(self, num_envs: int) -> None:
        """Raises ValueError if the agent cannot train on that many environments."""
        if reason := self._why_untrainable(num_envs):
            raise ValueError(reason)
        # One that has learnt, as from a checkpoint, may go on as it began.
        if not any(optimizer.state for optimizer in self._schedules.optimizers().values()):
            self._check_actions()

    # What the two bases fill in.

    def _check_actions(self) -> None:
        space = self.policy.action_space if self.action_space is None else self.action_space
        check_actions(self.policy, space)

    def _why_untrainable(self, rows: int) -> str | None:
        raise NotImplementedError

    def _also_to_store(self, inputs: Inputs, states: States, acted: dict[str, Inputs]) -> Inputs:
        """Runs straight after the policy. It adds the outputs of any other role to `acted`."""
        return {}

    def _model_inputs(self, observed: Observed) -> Inputs:
        return self._scaled(observed)

    def _explore(self, actions: Tensor, timestep: int, timesteps: int) -> Tensor:
        return actions

    def _before_storing(self, sample: dict[str, Tensor], finals: Observed | None) -> None:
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
        if self.memory is not None:
            spaces = {name: getattr(self, space) for name, (space, _) in api.OBSERVED.items()}
            self._allocate(**spaces, actions=self.action_space, rewards=1)
            self._allocate(torch.bool, terminated=1, truncated=1)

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

    @contextlib.contextmanager
    def _playing(self, rows: int) -> Iterator[None]:
        """Acts from zero states, out of training, and then puts back all that it found."""
        found, mode = dict(vars(self)), self.policy.training
        try:
            self._states = States({"policy": self.policy.eval()}, rows)
            self._states.restart(rows)
            self.training, self._resumed, self._last_stored = False, False, None
            yield
        finally:
            self.policy.train(mode)
            for name in ("training", "_states", "_resumed", "_last_stored"):
                setattr(self, name, found.get(name))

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
        if training and self._just_loaded:  # an agent that only plays keeps the file's scalers
            self._just_loaded = False
            scalers.restart_ruined(self._scalers())
        exploring, chosen = training and timesteps, {}  # loops that play give 0 of 0 timesteps
        if exploring and self._last_stored is None:
            self.check_trainable(rows)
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
        actions = chosen.get("taken_actions", actions)
        if isinstance(self.policy, ScaledActions):
            if training and self._acted is not None:
                self._acted["actions"] = actions  # the drawn ones, whose probability is stored
            actions = self.policy.action_scale.nearest(actions)
        return actions, outputs

    def _step(
        self, observed: Observed, chosen: Inputs, before: StatesByRole, training: bool
    ) -> tuple[Tensor, Inputs, dict[str, Tensor], StatesByRole]:
        """The policy's results, what to store, and the new states. It changes nothing."""
        # Copies too, since an environment may overwrite its observations.
        observed, faults = nonfinite.zeroed(observed)
        to_store = {nonfinite.KEY: faults} if training else {}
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
        if isinstance(step.infos, dict) and environments.RESETS_LATE in step.infos:
            raise ValueError(
                "expected an environment that resets within the step, found a gymnasium vector "
                "environment that resets on the next one, which is then no transition: wrap it "
                "with fastrnn.skrl.wrap_env in place of skrl's"
            )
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
            actions = step.actions
            if (drawn := sample.get("actions")) is not None:  # unless the caller took others
                sent = self.policy.action_scale.nearest(drawn)
                actions = torch.where(actions == sent, drawn, actions)
            sample.update(actions=actions, terminated=step.terminated, truncated=step.truncated)
            if self._last_stored is None and self.checkpoint_interval > 0:
                sigterm.save_first(self._write_last_checkpoint)
            self._acted, self._following = None, _in_float32(step.following)
            names, following = list(self._following), list(self._following.values())
            finals = environments.final_observations(step.infos, following, step.truncated)
            self._before_storing(sample, dict(zip(names, finals, strict=True)) if finals else None)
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

    def _acting_conditions(self) -> Conditions:
        return self._conditions(*self._ACTING)


def _in_float32(observed: Observed) -> Observed:
    """As the memory and the models are. MuJoCo's tasks show float64."""
    return {name: x.float() if x.dtype == torch.float64 else x for name, x in observed.items()}

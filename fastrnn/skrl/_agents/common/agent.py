"""The base of all agents: it acts, records transitions, and carries the states in between."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from skrl import config
from torch import Tensor

from fastrnn._rl import sigterm
from fastrnn._rl.graphs import CudaGraph, Graphs
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.replay import States
from fastrnn._rl.statistics import DeviceLog, EpisodeStatistics, Tags, spread_tags
from fastrnn._rl.step import GraphedStep
from fastrnn.skrl._agents.common import checkpoints, exploration, nonfinite, scalers, schedules
from fastrnn.skrl._agents.common.checkpoint_files import File
from fastrnn.skrl._agents.common.episodes import LiveEpisodes
from fastrnn.skrl._compat import api, environments, private
from fastrnn.skrl._compat.hooks import Inputs, Observed, Result, Transition
from fastrnn.skrl._models import calls
from fastrnn.skrl._models.actions import ScaledActions
from fastrnn.skrl._models.sequences import new_states

STEP_TAGS = spread_tags("Reward / Instantaneous reward")
EPISODE_TAGS = spread_tags("Reward / Total reward", "Episode / Total timesteps")
_LARGEST_HEAP_BLOCK = 31 << 20  # bytes; glibc learns nothing from one of 32 MiB or more


class RecurrentAgent(api.Adapter):
    """The base of all agents. It goes before skrl's agent, which makes the optimizers."""

    training: bool
    tracks_episodes = True  # a loop that adds up the rewards itself turns this off
    # The on-policy and off-policy bases give these.
    _ACTING: tuple[str, ...]  # the roles whose states advance at each step of training
    _why_untrainable: Callable[..., str | None]
    _store: Callable[..., int]
    _update_weights: Callable[..., None]

    def __init__(self, *args: Any, cuda_graph: CudaGraph = "auto", **kwargs: Any) -> None:
        if cuda_graph not in ("auto", True, False):
            raise ValueError(
                f"expected cuda_graph to be 'auto', True or False, found {cuda_graph!r}"
            )
        super().__init__(*args, **kwargs)
        self._memory: Any = None  # a `Memory`, from `init` on
        self._graphs = Graphs(cuda_graph, self.device)
        self._step = GraphedStep(self._graphs, self.device, config.torch.world_size)
        self._checkpoints = checkpoints.Checkpoints(self)
        self._nonfinite, self._random_actions = nonfinite.Warnings(), exploration.RandomActions()
        self._episodes: LiveEpisodes | None = None
        self._paused: LiveEpisodes | None = None  # training's, during an evaluation
        if self.device.type == "cpu":
            # glibc returns free memory to the system once it exceeds twice the largest block freed
            # so far, so each gradient step would fault its pages in again. Freeing one large block,
            # which is never touched, raises that threshold.
            torch.empty(_LARGEST_HEAP_BLOCK, dtype=torch.uint8, device="cpu")

    def reset_states(self, done: Tensor | None = None) -> None:
        """Zeroes the recurrent states of some environments, or of all.

        `record_transition` does this wherever an episode ends. If you call it during training, the
        update resets at the same step, but the return continues.

        Args:
            done: `[num_envs]` or `[num_envs, 1]`, non-zero where to reset. None resets all.
        """
        live = self._live()
        shapes = (live.num_envs,), (live.num_envs, 1)
        done = torch.as_tensor(torch.ones(shapes[0]) if done is None else done, device=self.device)
        if done.shape not in shapes:
            raise ValueError(
                f"expected done of shape {[*shapes[0]]} or {[*shapes[1]]}, found {[*done.shape]}"
            )
        self._forget(done.reshape(-1, 1) != 0, truncate=False)
        live.doubt()

    def check_trainable(self, num_envs: int) -> None:
        """Raises ValueError if the agent cannot train on that many environments."""
        if reason := self._why_untrainable(num_envs):
            raise ValueError(reason)
        # An agent that has already trained, or loaded a checkpoint, skips the check of its actions.
        if not any(optimizer.state for optimizer in schedules.optimizers(self).values()):
            self._check_actions()

    def _check_actions(self) -> None:
        space = self.policy.action_space if self.action_space is None else self.action_space
        exploration.check_actions(self.policy, space)

    # Checkpoints.

    def save(self, path: File) -> None:
        """Saves the agent. If that is interrupted, an earlier file stays whole."""
        checkpoints.save(super().save, path)

    def load(self, path: File) -> None:
        """Loads a checkpoint of fastrnn's or of skrl's, without running any code from the file.

        A file that is damaged or does not fit the models raises ValueError, and changes nothing.
        """
        self._checkpoints.load(path)

    def write_checkpoint(self, timestep: int, timesteps: int) -> None:
        with self._checkpoints.drafting():
            super().write_checkpoint(timestep=timestep, timesteps=timesteps)

    def _write_last_checkpoint(self) -> None:
        self.write_checkpoint(self._live().timestep + 1, self._live().timestep + 1)

    # Statistics, under skrl's tags. They stay on the device until someone looks.

    @property
    def tracking_data(self) -> dict[str, list[float]]:
        for tag, values in self._log.read():
            self._tracked[tag] += values
        return self._tracked

    @tracking_data.setter
    def tracking_data(self, tracked: dict[str, list[float]]) -> None:
        self._tracked, self._log = tracked, DeviceLog()

    def track_data(self, tag: str, value: float) -> None:
        self._tracked[tag].append(value)

    def write_tracking_data(self, *args: Any, **kwargs: Any) -> None:
        super().write_tracking_data(*args, **kwargs)
        if self._episodes and self._episodes.statistics:
            self._episodes.statistics.forget_finished()

    def _track(self, tags: Tags, row: Tensor) -> None:
        self._log.append(tags, row)
        if getattr(self.track_data, "__func__", None) is not RecurrentAgent.track_data:
            for tag, values in self._log.read():  # whoever overrides it expects to hear at once
                for value in values:
                    self.track_data(tag, value)

    # Starting, ending and pausing episodes.

    def _start(self) -> None:
        """Starts new episodes. `init` calls this, and each new trainer calls `init`."""
        if earlier := self._paused or self._episodes:
            self._take_up(earlier)
            self._end_episodes()
        models = {role: model.eval() for role, model in self.models.items() if model is not None}
        self._length, states = calls.sequence_length(models), calls.zero_states(self.policy)
        num_envs = states[0].shape[1] if states else getattr(self.memory, "num_envs", 1)
        self._take_up(self._new_episodes(num_envs))
        self._live().statistics, self._paused = earlier.statistics if earlier else None, None

    def _live(self) -> LiveEpisodes:
        if self._episodes is None:
            raise RuntimeError(
                "call agent.init() first, or give the agent to a trainer, which does"
            )
        return self._episodes

    def _new_episodes(self, num_envs: int) -> LiveEpisodes:
        models = {role: self.models.get(role) for role in self._ACTING}
        others = {role: m for role, m in models.items() if m is not None and m is not self.policy}
        return LiveEpisodes({"policy": self.policy} | others, num_envs)

    def _take_up(self, episodes: LiveEpisodes | None) -> None:
        self._episodes = episodes
        private.show_states(self, episodes.states if episodes else {})

    def _switch_mode(self) -> None:
        """Starts an evaluation from zero states, or goes on with training where it stood."""
        if self.training and self._paused:
            self._take_up(self._paused)
            self._paused = None
        elif (live := self._episodes) and live.following and not self.training:
            live.doubt()
            self._paused = live
            self._take_up(self._new_episodes(live.num_envs))
        elif live:
            self._end_episodes()

    @contextlib.contextmanager
    def _playing(self, num_envs: int) -> Iterator[None]:
        """Lets `evaluate` act from zero states, and restores the states and modes afterwards."""
        episodes, modes = self._episodes, (self.training, self.policy.training)
        if episodes:
            episodes.doubt()  # it may play in training's own environment
        try:
            self.training, _ = False, self.policy.eval()
            self._take_up(self._new_episodes(num_envs))
            yield
        finally:
            self.training, _ = modes[0], self.policy.train(modes[1])
            self._take_up(episodes)

    def _end_episodes(self, where: Tensor | None = None) -> None:
        """Truncates episodes that ended without a `done`, as when the environment is reset."""
        live = self._live()
        if where is None:
            where = torch.ones(live.num_envs, 1, dtype=torch.bool, device=self.device)
        live.acted, live.in_doubt = None, False
        if live.statistics and live.statistics.num_envs == live.num_envs:
            live.statistics.running.masked_fill_(where, 0)
        self._forget(where, truncate=True)

    def _forget(self, where: Tensor, truncate: bool) -> None:
        (live := self._live()).forget(where)
        if live.stored_at is not None:
            self._memory.forget_after(live.stored_at, where, truncate)

    # A step: `_before_step`, `_act`, `_record`, and at times `_learn`.

    def _before_step(self, timestep: int) -> None:
        if live := self._episodes:
            if timestep == 0 and live.timestep != 0:
                self._end_episodes()  # a trainer has begun another run, and reset the environment
            live.timestep = timestep

    @torch.no_grad()
    def _act(self, observed: Observed, timestep: int, timesteps: int) -> Result:
        live, observed = self._live(), _in_float32(observed)
        if live.num_envs != (num_envs := len(observed[api.OBSERVATIONS])):
            self._end_episodes()
            self._take_up(live := self._new_episodes(num_envs))
            live.timestep = timestep
        if live.in_doubt:
            now, left = observed[api.OBSERVATIONS], live.following[api.OBSERVATIONS]
            moved = (now != left) & ~(now.isnan() & left.isnan())
            self._end_episodes(moved.reshape(num_envs, -1).any(1, keepdim=True))
        # An agent of skrl 1.4 is in training until told otherwise, even one that can only play.
        training = self.training and not self._why_untrainable(num_envs)
        exploring, chosen = training and timesteps, {}  # loops that play give 0 of 0 timesteps
        random_timesteps = api.read_configuration(self.cfg)["random_timesteps"]
        if exploring and live.stored_at is None and timesteps > random_timesteps:
            self.check_trainable(num_envs)
        if exploring and self._checkpoints.resuming is not None:
            self._checkpoints.resume(self._scalers().values())
        if exploring and timestep < random_timesteps:
            # The policy still runs, so that its state is right when it takes over.
            chosen["taken_actions"] = self._random_actions(self.policy, self._inputs(observed))
        before = dict(live.states)
        actions, outputs, sample, after = self._graphs.call(
            "acting", self._acting_conditions, self._run_models, observed, chosen, before, training
        )
        live.states.update(after)
        if exploring:
            actions = (
                chosen["taken_actions"] if chosen else self._explore(actions, timestep, timesteps)
            )
        if training:
            live.acted, live.reached = (sample | {"actions": actions}, before), dict(live.states)
        if isinstance(self.policy, ScaledActions):
            actions = self.policy.action_scale.nearest(actions)
        return actions, outputs

    def _run_models(
        self, observed: Observed, chosen: Inputs, states: States, training: bool
    ) -> tuple[Tensor, Inputs, dict[str, Tensor], States]:
        """Returns the actions, the policy's outputs, what to store, and the new states.

        It changes nothing in the agent, so that it can be a graph.
        """
        # Copies too, since an environment may overwrite its observations.
        observed, faults = nonfinite.zeroed(observed)
        inputs, sample = self._inputs(observed), {}
        with self._autocast():
            actions, outputs = calls.act(self.policy, inputs | chosen, "policy", states["policy"])
        returned = {"policy": [outputs]}
        if training:
            sample = observed | {nonfinite.KEY: faults} | self._also_act(inputs, states, returned)
        # In a shared model, each role may advance layers of its own.
        complete = training or self.policy is not self.models.get("value")
        after = {
            role: new_states(self.models[role], role, states[role], own, len(actions), complete)
            for role, own in returned.items()
            if states[role]
        }
        return actions, outputs, sample, after

    def _also_act(self, inputs: Inputs, states: States, returned: Any) -> dict[str, Tensor]:
        """Runs the acting models besides the policy, and returns further values to store.

        Their outputs are added to `returned`.
        """
        return {}

    def _explore(self, actions: Tensor, timestep: int, timesteps: int) -> Tensor:
        return actions

    def _record(self, step: Transition) -> None:
        environments.check_timely(step.infos)
        live, done = self._live(), step.terminated.logical_or(step.truncated)
        if self.write_interval > 0 and self.tracks_episodes:
            if live.statistics is None or live.statistics.num_envs != len(done):
                live.statistics = EpisodeStatistics(len(done), step.rewards.device)
            arguments = EpisodeStatistics.step, live.statistics, step.rewards, done
            rewards, episodes = self._graphs.call("keeping statistics", Conditions, *arguments)
            self._track(STEP_TAGS, rewards)
            self._track(EPISODE_TAGS, episodes)
        if self.training:
            if live.acted is None:
                cause = self._why_untrainable(len(done))
                raise ValueError(cause or "expected a call of act() before record_transition()")
            (sample, states), rewards, actions = live.acted, step.rewards, step.actions
            if shaper := api.read_configuration(self.cfg)["rewards_shaper"]:
                rewards = shaper(rewards, step.timestep, step.timesteps)
            if isinstance(self.policy, ScaledActions):
                # The drawn actions are stored with their probability, unless others were taken.
                sent = self.policy.action_scale.nearest(sample["actions"])
                actions = torch.where(actions == sent, sample["actions"], actions)
            sample["rewards"] = self._nonfinite.mark(rewards, sample, step.timestep)
            sample.update(
                actions=actions, terminated=step.terminated, truncated=step.truncated, forget=done
            )
            if live.stored_at is None and self.checkpoint_interval > 0:
                sigterm.save_first(self._write_last_checkpoint)
            live.acted, live.following = None, _in_float32(step.following)
            finals = environments.final_observations(step.infos, live.following, step.truncated)
            live.stored_at = self._store(sample, states, finals)
        live.forget(done)

    def _learn(self) -> None:
        self._update_weights()
        scalers.pool(self._scalers().values(), config.torch.world_size)
        if self._step.skipped.peek() and self._nonfinite.is_new("gradients"):
            warnings.warn(nonfinite.SKIPPED_STEP.format(self._live().timestep), stacklevel=2)

    # What acting and learning share.

    def _scalers(self) -> dict[str, Any]:
        """Returns the scaler of each thing that is observed, and any other."""
        return api.scalers(self)

    def _inputs(self, observed: Observed) -> Inputs:
        own = api.scalers(self)
        return {name: own[name](x) for name, x in observed.items()}

    def _autocast(self) -> torch.autocast:
        enabled = api.read_configuration(self.cfg)["mixed_precision"]
        # With no cache, since a graph has to cast the weights again at each replay.
        return torch.autocast(self.device.type, None, enabled, cache_enabled=False)

    def _graphed(self, name: str, step: Callable[..., Any]) -> Callable[..., Any]:
        """Prepares `step`, which takes one gradient step, for one update."""
        optimizers = list(schedules.optimizers(self).values())
        return self._step.prepare(name, step, optimizers, self.scaler, self._training_conditions)

    def _acting_conditions(self) -> Conditions:
        return self._conditions(self._ACTING)

    def _training_conditions(self, roles: Any = None) -> Conditions:
        held = self._conditions(roles or self.models)
        held.add_tensors("the memory", self._memory.tensors())
        return held

    def _conditions(self, roles: Any) -> Conditions:
        held = Conditions(
            [("mixed_precision", api.read_configuration(self.cfg)["mixed_precision"])]
        )
        held.add_modules([*map(self.models.get, roles), *self._scalers().values()])
        return held


def _in_float32(observed: Observed) -> Observed:
    """Converts MuJoCo's float64 to the dtype of the memory and the models."""
    return {name: x.float() if x.dtype == torch.float64 else x for name, x in observed.items()}

"""skrl's statistics, under skrl's tags: gathered on the device, and read when someone looks."""

from collections import defaultdict
from typing import Any

from skrl.agents.torch import Agent
from torch import Tensor

from fastrnn._rl.graphs import Graphs
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.statistics import DeviceLog, Episodes, Tags


def spread_tags(*names: str) -> Tags:
    return tuple(f"{name} ({kind})" for name in names for kind in ("max", "min", "mean"))


_STEP_TAGS = spread_tags("Reward / Instantaneous reward")
_EPISODE_TAGS = spread_tags("Reward / Total reward", "Episode / Total timesteps")


class Statistics(Agent):
    _graphs: Graphs
    _episodes: Episodes | None = None

    @property
    def tracking_data(self) -> dict[str, list[float]]:
        """skrl looks when it writes to TensorBoard, and when it picks the best checkpoint."""
        self._read_logs()
        return self._tracked

    @tracking_data.setter
    def tracking_data(self, tracked: dict[str, list[float]]) -> None:
        self._tracked = tracked
        self._logs = defaultdict[Tags, DeviceLog](DeviceLog)

    def track_data(self, tag: str, value: float) -> None:
        self._tracked[tag].append(value)

    def write_tracking_data(self, *args: Any, **kwargs: Any) -> None:
        super().write_tracking_data(*args, **kwargs)
        if self._episodes:
            self._episodes.forget_finished()

    def _track(self, tags: Tags, values: Tensor) -> None:
        """Keeps `values`, one for each tag. A further one, if it is 0, says to tell none."""
        self._logs[tags].append(values)
        if getattr(self.track_data, "__func__", None) is not Statistics.track_data:
            # Whoever has overridden it expects to hear at once.
            for tag, column in self._logs.pop(tags).read(tags).items():
                for value in column:
                    self.track_data(tag, value)

    def _track_step(self, rewards: Tensor, done: Tensor) -> None:
        if self.write_interval > 0:
            if self._episodes is None or self._episodes.rows != len(rewards):
                self._episodes = Episodes(len(rewards), rewards.device)
            step, episodes = self._graphs.call(
                "keeping statistics", Conditions, Episodes.step, self._episodes, rewards, done
            )
            self._track(_STEP_TAGS, step)
            self._track(_EPISODE_TAGS, episodes)

    def _abandon_episodes(self, done: Tensor) -> None:
        if self._episodes and self._episodes.rows == len(done):
            self._episodes.running.masked_fill_(done, 0)

    def _read_logs(self) -> None:
        for tags, log in self._logs.items():
            for tag, column in log.read(tags).items():
                self._tracked[tag] += column
        self._logs.clear()

"""What the training loop calls after each step: it logs, evaluates, saves and shows progress."""

import contextlib
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fastrnn._cli import folder, tables
from fastrnn._cli.checkpoints import Checkpoints
from fastrnn._cli.dashboards import Dashboards
from fastrnn._cli.episodes import EpisodeLog
from fastrnn._cli.evaluation import Evaluation
from fastrnn._rl.sigterm import Stop

Callback = Callable[[int], None]  # it is given the run's transitions so far


class Every:
    """Calls a callback when the transitions pass a multiple of `interval`, and at the budget."""

    def __init__(self, interval: int, callback: Callback, last: int, budget: int) -> None:
        """`last` is the transitions at the last call, or at the run's start."""
        self._interval, self._callback, self._budget = interval, callback, budget
        self._plan(last)

    def __call__(self, transitions: int) -> None:
        if transitions >= self._due:
            self._plan(transitions)
            self._callback(transitions)

    def _plan(self, last: int) -> None:
        self._due = min((last // self._interval + 1) * self._interval, self._budget)


class Evaluations(contextlib.ExitStack):
    """Evaluates the agent into `evaluations.csv`, and saves it if it is the best so far."""

    def __init__(
        self,
        path: Path,
        agent: Any,
        evaluation: Evaluation,
        checkpoints: Checkpoints,
        dashboards: Dashboards,
        stop: Stop,
    ) -> None:
        super().__init__()
        self._agent, self._evaluation, self._checkpoints = agent, evaluation, checkpoints
        self._dashboards, self._stop = dashboards, stop
        # The transitions and the mean return of the latest evaluation.
        self.latest = max(tables.returns(path / folder.EVALUATIONS), default=None)
        self._table = tables.Table(path / folder.EVALUATIONS, "standard_deviation", "episodes")
        self.callback(self._table.close)
        self.callback(evaluation.close)

    def __call__(self, transitions: int) -> None:
        with self._stop.at_once():
            if self._stop.signal:
                return
            returns = self._evaluation.returns(self._agent)
        mean, deviation = returns.mean().item(), returns.std(correction=0).item()
        self.latest = transitions, mean
        self._table.append([(transitions, f"{mean:.7g}", f"{deviation:.7g}", len(returns))])
        self._table.sync()
        self._dashboards.add_scalar("Evaluation / Total reward (mean)", mean)
        self._dashboards.write(transitions)
        self._checkpoints.save_if_best(mean)


class ProgressBar(contextlib.ExitStack):
    """Shows the transitions, their speed, and the latest returns of training and evaluation."""

    def __init__(
        self,
        start: int,
        budget: int,
        episodes: EpisodeLog,
        evaluations: Evaluations | None,
    ) -> None:
        super().__init__()
        self._episodes, self._evaluations = episodes, evaluations
        bar = tqdm(
            initial=start,
            total=budget,
            unit=" transitions",
            unit_scale=True,
            smoothing=0,  # steps are quick and updates slow: show the speed of both
            mininterval=0.2 if sys.stdout.isatty() else 10,
            file=sys.stdout,
        )
        self._bar = self.enter_context(bar)
        self.callback(self._show_returns)

    def __call__(self, transitions: int) -> None:
        if self._bar.update(transitions - self._bar.n):
            self._show_returns()

    def _show_returns(self) -> None:
        self._episodes.write()
        recent, evaluated = self._episodes.recent, self._evaluations and self._evaluations.latest
        shown = [f"return {statistics.fmean(recent):.4g}"] if recent else []
        shown += [f"evaluated {evaluated[1]:.4g}"] if evaluated else []
        self._bar.set_postfix_str(", ".join(shown), refresh=False)

"""Writes a run's numbers for TensorBoard, and for Weights & Biases."""

import contextlib
import importlib
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from fastrnn._cli.settings import Settings
from fastrnn.skrl._runner import values

_KEYWORDS = "agent.experiment.wandb_kwargs"


class Dashboards(contextlib.ExitStack):
    """Serves as an agent's `writer`, and counts its steps in transitions.

    It writes in the caller's thread, unlike skrl's writer, so a full disk raises in the loop.
    """

    def __init__(self, path: Path, settings: Settings, tensorboard: bool, start: int) -> None:
        """`start` is the run's transitions so far. TensorBoard drops any point after that."""
        super().__init__()
        self._scalars: dict[str, float] = {}
        self._events = self._wandb = None
        if wandb := wandb_module(settings):
            self._wandb = self.enter_context(_start_wandb(wandb, path, settings))
        if tensorboard:
            file = self.enter_context((path / f"events.out.tfevents.{time.time_ns()}").open("xb"))
            self._events = RecordWriter(file)
            self._write_event(file_version="brain.Event:2")
            self._write_event(step=start + 1, session_log=SessionLog(status=SessionLog.START))

    def add_scalar(self, tag: str, value: float, timestep: int | None = None) -> None:
        """Holds a number until `write`."""
        self._scalars[tag] = float(value)

    def write(self, transitions: int) -> None:
        scalars, self._scalars = self._scalars, {}
        if self._events:
            summary = Summary(value=[{"tag": t, "simple_value": x} for t, x in scalars.items()])
            self._write_event(step=transitions, summary=summary)
        if self._wandb:
            self._wandb.log(scalars, step=transitions)

    def _write_event(self, **fields: Any) -> None:
        assert self._events
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()


def wandb_module(settings: Settings) -> Any:
    """Imports wandb if the run asks for it, and checks the names of its arguments."""
    if not settings.logs_to_wandb:
        return None
    try:
        wandb = importlib.import_module("wandb")
    except ImportError as error:
        raise ImportError(f"agent.experiment.wandb needs `pip install wandb`: {error}") from error
    given = settings.experiment.get("wandb_kwargs") or {}
    values.mapping(_KEYWORDS, given, values.keywords(wandb.init))
    return wandb


def _start_wandb(wandb: Any, path: Path, settings: Settings) -> Any:
    given = settings.experiment.get("wandb_kwargs") or {}
    name = settings.experiment.get("experiment_name") or "/".join(path.resolve().parts[-2:])
    try:
        config = settings.cfg | (given.get("config") or {})
        return wandb.init(**{"name": name, "dir": path} | given | {"config": config})
    except (wandb.Error, ValueError, TypeError) as error:
        raise ConnectionError(f"Weights & Biases did not start: {error}") from error

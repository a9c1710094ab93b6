"""The `fastrnn` command."""

import argparse
import contextlib
import decimal
import importlib
import io
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

import fastrnn
from fastrnn._ops.choice import NAMES

CELLS = ("lstm", "gru", "rnn", "mingru", "lru", "none")
EPISODES, EPISODES_DURING_A_RUN = 200, 20  # of an evaluation, by default
RECIPES = Path(__file__).with_name("recipes")


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows lacks most letters of a path
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(_parser(), arguments)
    except KeyboardInterrupt:
        print("fastrnn: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT


def _run(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> int:
    options = vars(parser.parse_args(arguments))
    try:
        # Imported only now, so that `check` and `bench` need nothing but torch.
        command = importlib.import_module(f"fastrnn._cli.{options.pop('command')}")
    except ImportError as error:
        parser.exit(1, f"fastrnn: {error}. This command needs the [skrl] extra of fastrnn\n")
    with refusing(OSError):
        return int(command.run(**options))


@contextlib.contextmanager
def refusing(errors: Any = (ValueError, ImportError)) -> Iterator[None]:
    """Ends the command with one line on these errors; by default, on those of bad input."""
    try:
        yield
    except errors as error:
        print("fastrnn:", *str(error).split(), file=sys.stderr)
        sys.exit(1)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fastrnn", description="Recurrent layers that reset.")
    parser.add_argument("--version", action="version", version=fastrnn.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    about = "compare each backend with the reference on this machine"
    add = commands.add_parser("check", help=about, description=about).add_argument
    add("--backend", dest="backends", action="append", choices=NAMES[1:], default=[],
        help="Checks only this backend. It may be repeated.")  # fmt: skip

    about = "time each route beside torch's layer and the loops that reset it, on this machine"
    add = commands.add_parser("bench", help=about, description=about).add_argument
    add("--shape", action="append", dest="shapes", metavar="SHAPE",
        help="A cell and its sizes, such as LSTM,B=64,T=16,I=32,H=128, or a named workload with "
        "changes, such as sac,H=400. The cells are LSTM, GRU, RNN, RNN_RELU, MinGRU and LRU. Add "
        "layers=2, done=0.5, or forward for a call without gradients. Repeatable.")  # fmt: skip
    add(
        "--json", type=Path, dest="json_file", metavar="FILE", help="Writes every figure there too."
    )
    add("--save", action="store_true", help='Makes "auto" take the fastest route for each shape.')

    about = "train a recurrent agent"
    _add_train_flags(commands.add_parser("train", help=about, description=about))

    about = "measure the mean return of a run's agent"
    add = _reading_a_run(commands.add_parser("eval", help=about, description=about))
    add("--episodes", type=_integer(1, 10**7), default=EPISODES, metavar="N",
        help="Plays this many episodes. The default is %(default)s.")  # fmt: skip
    add("--seed", type=_SEED, metavar="N",
        help="Chooses the episodes. The default is the run's seed plus 1.")  # fmt: skip
    add("--video", type=Path, metavar="FILE",
        help="Also films one episode, into a new .gif or .mp4 file.")  # fmt: skip
    add("--device", **_DEVICE)

    about = "write a run's policy to a file that runs without fastrnn"
    add = _reading_a_run(commands.add_parser("export", help=about, description=about))
    add("file", type=Path, metavar="FILE", help="A new file: .onnx, or .pt for TorchScript.")
    add("--rows", type=_integer(1, 65_536), metavar="N",
        help="Fixes the number of rows in the file's inputs. By default it takes any.")  # fmt: skip

    about = "draw learning curves, with the median and range of runs that differ only in seed"
    add = commands.add_parser("plot", help=about, description=about).add_argument
    add("paths", type=Path, nargs="+", metavar="DIR", help="A run's folder, or a folder of runs.")
    add("--out", type=Path, required=True, metavar="FILE",
        help="A .png, .svg or .pdf file. Only an earlier plot is replaced.")  # fmt: skip
    return parser


def _add_train_flags(train: argparse.ArgumentParser) -> None:
    # fmt: off
    add = train.add_argument
    add("--env", metavar="ID",
        help="The task: a gymnasium id, or module:Id if importing that module registers it. The "
        "default is a built-in pendulum that hides its velocity.")
    add("--agent", type=str.lower, choices=["ppo", "sac", "td3", "ddpg"],
        help="The algorithm. The default is ppo, or that of --config.")
    add("--cell", type=str.lower, choices=CELLS,
        help="The recurrent layer. The default is lstm, or that of --config.")
    budget = train.add_mutually_exclusive_group().add_argument
    count: dict[str, Any] = {"type": _integer(1, 2**63), "metavar": "N"}
    budget("--transitions", **count,
           help="The budget, in steps of all environments together. The default is the recipe's.")
    budget("--timesteps", **count, help="The budget, in steps that each environment takes.")
    add("--seed", type=_SEED, nargs="+", action="extend", metavar="N",
        help="Seeds the weights, the exploration and the task. Several seeds give one run each, in "
        "folders under --out. The default is 0, or that of --config.")
    add("--num-envs", type=_integer(1, 65_536), metavar="N",
        help="Steps this many environments side by side. The default is the recipe's.")
    add("--config", type=Path, metavar="FILE",
        help=f"A Runner's YAML. The default is a recipe in {str(RECIPES).replace('%', '%%')}.")
    add("--set", action="append", metavar="KEY=VALUE",
        help="Overrides a dotted key of the configuration, such as agent.discount_factor=0.99, or "
        "x-fastrnn.env_kwargs.g=9.81 for an argument of the task. A number selects a list's item, "
        "and * every model, as in models.*.network.0.layers.0=128. It may be repeated.")
    add("--eval-every", **count,
        help="Evaluates every N transitions into evaluations.csv, and picks the best checkpoint by "
        "that. By default the agent is evaluated only at the end.")
    add("--eval-episodes", type=_integer(0, 10**7), metavar="N",
        help="Plays this many episodes in each evaluation, and 0 evaluates nothing. The default is "
        f"{EPISODES_DURING_A_RUN} during the run, and {EPISODES} at its end.")
    add("--device", **_DEVICE)
    add("--out", type=Path, metavar="DIR",
        help="The run's folder. The default is a new one in runs/.")
    add("--resume", type=Path, metavar="DIR",
        help="Goes on with the run or the seeds in that folder, to their budget or a larger one.")
    # fmt: on


def _reading_a_run(command: argparse.ArgumentParser) -> Callable[..., argparse.Action]:
    """Adds the arguments that name an agent, and returns the function that adds more."""
    add = command.add_argument
    add("path", type=Path, metavar="DIR", help="The run's folder.")
    add("--checkpoint", default="latest", metavar="WHICH",
        help="Takes `best`, `latest` or a checkpoint's file. The default is latest.")  # fmt: skip
    return add


def _integer(least: int, most: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        with contextlib.suppress(ValueError, ArithmeticError):
            number = decimal.Decimal(text)  # which takes 2e6 and 2_000_000 too
            if least <= number <= most and number == int(number):
                return int(number)
        raise argparse.ArgumentTypeError(f"expected {least} to {most}, in digits, found {text}")

    return integer


def _device(text: str) -> torch.device:
    try:
        torch.zeros(1, device=text).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise argparse.ArgumentTypeError(f"cannot compute on {text!r}: {cause}") from error
    return torch.device(text)


_SEED = _integer(0, 2**32 - 1)
_DEVICE: dict[str, Any] = {
    "type": _device,
    "metavar": "D",
    "help": "A device, as torch names it. The default is a GPU, if there is one.",
}

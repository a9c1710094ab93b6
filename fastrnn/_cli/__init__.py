"""The `fastrnn` command."""

import argparse
import contextlib
import decimal
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

import fastrnn
from fastrnn._ops.choice import NAMES

CELLS = ("lstm", "gru", "rnn", "none")
EPISODES = 200  # of an evaluation
RECIPES = Path(__file__).with_name("recipes")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    try:
        # Only now, so that `check` and `bench` need nothing but torch.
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
        help="only this one; may be repeated")  # fmt: skip

    about = "time each route beside torch's layer and the loops that reset it, on this machine"
    add = commands.add_parser("bench", help=about, description=about).add_argument
    shapes = "such as LSTM,B=64,T=16,I=32,H=128; add ,forward for a call without gradients"
    add("--shape", action="append", dest="shapes", metavar="SHAPE", help=f"{shapes}. Repeatable")
    add("--json", type=Path, dest="json_file", metavar="FILE", help="write every figure there too")
    add("--save", action="store_true", help='make "auto" take the fastest route for each shape')

    about = "train a recurrent agent"
    train = commands.add_parser("train", help=about, description=about)
    add = train.add_argument
    device: dict[str, Any] = {"type": _device, "metavar": "D", "help": "default: a GPU, if any"}
    add("--agent", type=str.lower, choices=["ppo", "sac", "td3", "ddpg"], help="default: ppo")
    add("--cell", type=str.lower, choices=CELLS, help="default: lstm, or as in --config")
    add("--env", metavar="ID", help="a gymnasium id, or module:Id; default: a built-in pendulum")
    recipes = str(RECIPES).replace("%", "%%")
    add("--config", type=Path, metavar="FILE", help=f"a Runner's YAML; default: one in {recipes}")
    add("--seed", type=_integer(0, 2**32 - 1), metavar="N", help="default: 0, or as in --config")
    add("--num-envs", type=_integer(1, 65_536), metavar="N", help="default: the recipe's")
    add("--set", action="append", metavar="KEY=VALUE", help="overrides a dotted key")
    add("--device", **device)
    add("--out", type=Path, metavar="DIR", help="default: a new folder in runs/")
    add("--resume", type=Path, metavar="DIR", help="go on with that run, to its budget or a larger")
    add = train.add_mutually_exclusive_group().add_argument
    count: dict[str, Any] = {"type": _integer(1, 2**63), "metavar": "N"}
    add("--transitions", **count, help="the budget, in steps of all environments added together")
    add("--timesteps", **count, help="the budget, in steps that each environment takes")

    about = "measure the mean return of a run's agent"
    add = commands.add_parser("eval", help=about, description=about).add_argument
    add("path", type=Path, metavar="DIR", help="the run's folder")
    add("--episodes", type=_integer(1, 10**7), default=EPISODES, metavar="N",
        help="default: %(default)s")  # fmt: skip
    add("--device", **device)

    about = "write a run's policy to a file that runs without fastrnn"
    add = commands.add_parser("export", help=about, description=about).add_argument
    add("path", type=Path, metavar="DIR", help="the run's folder")
    add("file", type=Path, metavar="FILE", help="a new file: .onnx, or .pt for TorchScript")
    return parser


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

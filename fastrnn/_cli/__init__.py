"""The `fastrnn` command."""

import argparse
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import fastrnn
from fastrnn._backends.registry import NAMES


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    try:
        # Only now, so that `check` and `bench` need nothing but torch.
        command = importlib.import_module(f"fastrnn._cli.{options.pop('command')}")
    except ImportError as error:
        parser.exit(1, f"fastrnn: {error}. This command needs the [skrl] extra of fastrnn\n")
    try:
        return int(command.run(**options))
    except OSError as error:
        parser.exit(1, f"fastrnn: {error}\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastrnn", description="Recurrent layers that reset.")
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
    add = commands.add_parser("train", help=about, description=about).add_argument
    add("--agent", choices=["ppo", "sac"], default="ppo")
    add("--cell", choices=["lstm", "gru"], default="lstm")
    add("--env", metavar="ID", help="a gymnasium id; default: a pendulum that hides its velocity")
    add("--seed", type=_integer(0, 2**32 - 1), default=0, metavar="N")
    add("--timesteps", type=_integer(1, 2**63), metavar="N", help="steps, each of all environments")
    add("--device", type=_device, metavar="D", help="default: the GPU if there is one")
    add("--out", type=Path, metavar="DIR", help="default: a new folder in runs/")
    return parser


def _integer(least: int, most: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"expected {least} to {most}, found {text}")
        return int(text)

    return integer


def _device(text: str) -> torch.device:
    try:
        torch.zeros(1, device=text).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise argparse.ArgumentTypeError(f"cannot compute on {text!r}: {cause}") from error
    return torch.device(text)

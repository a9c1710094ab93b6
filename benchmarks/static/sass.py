"""Reads compiled kernels: their instructions, their loops, and what they ask of a card."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import triton

MMA = ("HMMA", "HGMMA")
_TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ +)?([A-Z][\w.]*)([^;]*);")


class Instruction(NamedTuple):
    address: int
    predicate: str
    mnemonic: str
    operands: str

    @property
    def opcode(self) -> str:
        return self.mnemonic.partition(".")[0]

    @property
    def target(self) -> int | None:
        """Where it may jump to, in a warp that has not diverged. An absolute call is a failure."""
        elsewhere = self.mnemonic.startswith(("BRA.DIV", "CALL.ABS"))
        jumps = self.opcode in ("BRA", "CALL") and not elsewhere
        return int(self.operands.split()[-1], 16) if jumps else None

    @property
    def falls_through(self) -> bool:
        always = not self.predicate and "," not in self.operands
        ends = self.opcode in ("BRA", "EXIT", "RET") or self.mnemonic.startswith("CALL.ABS")
        return not (always and ends)


class Loop(NamedTuple):
    """From the target of a backward branch to that branch."""

    body: list[Instruction]
    inner: list["Loop"]

    def count(self, *opcodes: str) -> int:
        return sum(instruction.opcode in opcodes for instruction in self.body)

    def walk(self) -> Iterator["Loop"]:
        for loop in self.inner:
            yield loop
            yield from loop.walk()


def resources(cubin: bytes) -> dict[str, dict[str, int]]:
    """By kernel: its registers, and the bytes of its stack and of its static shared memory."""
    usage = _dump(cubin, "-res-usage")
    found = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", usage)
    keys = "registers", "spilled", "static_shared"
    return {name: dict(zip(keys, map(int, counts), strict=True)) for name, *counts in found}


def disassemble(cubin: bytes, kernel: str) -> Loop:
    """A whole kernel, as a loop that runs once."""
    found = _INSTRUCTION.findall(_dump(cubin, "-sass", "-fun", kernel))
    return _nest(_reachable([Instruction(int(at, 16), *rest) for at, *rest in found]))


def _reachable(code: list[Instruction]) -> list[Instruction]:
    """Leaves out the padding, and the detours of a diverged warp, which would look like loops."""
    index_of = {instruction.address: index for index, instruction in enumerate(code)}
    reached, pending = set(), [0]
    while pending:
        if (index := pending.pop()) not in reached:
            reached.add(index)
            pending += [index + 1] if code[index].falls_through else []
            pending += [] if (target := code[index].target) is None else [index_of[target]]
    return [code[index] for index in sorted(reached)]


def _nest(body: list[Instruction], start: int | None = None) -> Loop:
    """`start` is where the loop itself begins: a branch to there is no inner loop."""
    inner: list[Loop] = []
    for branch in reversed(body):
        target = branch.target
        if target is None or (inner and branch.address >= inner[0].body[0].address):
            continue
        if body[0].address <= target < branch.address and target != start:
            inner.insert(
                0, _nest([i for i in body if target <= i.address <= branch.address], target)
            )
    return Loop(body, inner)


def _dump(cubin: bytes, *options: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [_TOOLS / "cuobjdump", *options, file.name]
        return subprocess.check_output(command, text=True, env={"PATH": str(_TOOLS)})

"""Finds the Python values that users' code reads and sets in a call. A replay skips that code.

The search starts from the functions on the stack while the call's ops run. It follows the globals,
closures and attributes that they name, into containers and further functions.
"""

import collections
import contextlib
import dis
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fastrnn._torch_private import buffers_of, children_of, parameters_of

_LIBRARIES = {"fastrnn", "numpy", "tensordict", "torch", *sys.stdlib_module_names}
_PLAIN = {type(None), bool, int, float, str, bytes}
_MOST_ITEMS = 256  # of a container or an array; in a larger one, only the length is followed
_MOST_FUNCTIONS = 100  # beyond those on the stack, nearest first: one may lead into a large library
_ABSENT = object()


class Slot(NamedTuple):
    """A place that holds a value."""

    name: str
    read: Callable[[], object]


class Values:
    """Remembers the values in some slots, to detect a later change."""

    def __init__(self, slots: list[Slot]) -> None:
        self._held = [(name, read, read()) for name, read in slots]

    def changed(self) -> str | None:
        """Returns the name of a slot whose value has changed, or None."""
        for name, read, before in self._held:
            now = read()
            if now is not before and not (type(now) is type(before) in _PLAIN and now == before):
                return name
        return None


class Callers:
    """Collects the code and the objects on the stack."""

    def __init__(self) -> None:
        self.globals: dict[CodeType, dict[str, Any]] = {}  # of users' code
        self._owners = weakref.WeakValueDictionary[tuple[int, bool], Any]()

    def add(self, frame: FrameType) -> None:
        code, of_users = frame.f_code, not _is_library(frame.f_globals.get("__name__"))
        if of_users:
            self.globals[code] = frame.f_globals
        if code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            with contextlib.suppress(TypeError):  # it takes no weak reference
                self._owners[id(owner), of_users] = owner

    def owners(self, only_users: bool = False) -> list[Any]:
        """Returns the objects whose methods were called, and that outlive the call."""
        return [owner for (_, own), owner in self._owners.items() if own or not only_users]


class UserCode:
    """Lists the slots that a call reads, and the attributes that it may set."""

    def __init__(self, callers: Callers, function: object) -> None:
        self._globals = dict(callers.globals)
        self._most = len(self._globals) + _MOST_FUNCTIONS
        self._read, self._set = set[str](), set[str]()
        known = -1
        while known < len(self._globals):  # a function that is reached names further attributes
            known = len(self._globals)
            self.inputs: list[Slot] = []
            self.outputs: list[tuple[dict[str, Any], str]] = []
            self._seen: dict[int, object] = {}
            mentions = {code: list(_mentions(code)) for code in self._globals}
            self._read = {code.co_name for code in mentions}  # a method leads to its closure
            self._read |= {m.name for each in mentions.values() for m in each if m.reads_first}
            self._read.discard("__init__")  # or one constructor would lead to those of all objects
            self._set = {m.name for each in mentions.values() for m in each if m.sets}
            for code, found in mentions.items():
                for name in {m.name for m in found if m.is_global}:
                    self._add_entry(self._globals[code], name)
            for root in (function, *callers.owners(only_users=True)):
                self._follow("an object", root)
        self._seen.clear()

    def _add(self, name: str, read: Callable[[], object]) -> None:
        self.inputs.append(Slot(name, read))
        self._follow(name, read())

    def _add_entry(self, table: Any, name: str) -> None:
        is_output = name in self._set and isinstance(table, dict)
        if is_output:
            self.outputs.append((table, name))
        # Skip a tensor that the call sets: if it is also read, `Watch` sees that in the ops.
        if name in self._read and not (is_output and type(table.get(name)) not in _PLAIN):
            self._add(name, functools.partial(table.get, name, _ABSENT))

    def _follow(self, name: str, value: Any) -> None:
        if type(value) in _PLAIN or isinstance(value, Tensor) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray):
            if value.size <= _MOST_ITEMS:
                self._add(name, value.tobytes)
        elif isinstance(value, FunctionType):
            self._follow_function(value)
        elif isinstance(value, functools.partial):
            self._follow(name, (value.func, value.args, value.keywords))
        elif isinstance(value, property):
            self._follow(name, value.fget)
        elif inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
            self._follow(name, (value.__func__, getattr(value, "__self__", None)))
        elif isinstance(value, dict | list | tuple | set | collections.deque):
            self._follow_items(name, value)
        else:
            self._follow_attributes(value)

    def _follow_attributes(self, owner: object) -> None:
        own, inherited = _attribute_tables(owner)
        for name in self._read | self._set:
            table = next((each for each in (*own, *inherited) if name in each), None)
            if table is not None and not _is_library(table.get("__module__")):
                self._add_entry(table, name)
                if own and name not in own[0]:  # the instance may shadow it later
                    self._add_entry(own[0], name)

    def _follow_function(self, function: FunctionType) -> None:
        code = function.__code__
        if _is_library(function.__globals__.get("__name__")):
            self._follow(code.co_name, vars(function).get("__wrapped__"))
            return
        if len(self._globals) >= self._most and code not in self._globals:
            return
        self._globals[code] = function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is empty
                cell.cell_contents  # noqa: B018
                self._add(name, functools.partial(getattr, cell, "cell_contents"))

    def _follow_items(self, name: str, items: Any) -> None:
        self._add(name, items.__len__)  # first, so that no item past the end is read
        if len(items) > _MOST_ITEMS or isinstance(items, set):
            return
        for key in list(items) if isinstance(items, dict) else range(len(items)):
            get = items.get if isinstance(items, dict) else items.__getitem__
            self._add(name, functools.partial(get, key))


class _Mention(NamedTuple):
    name: str
    is_global: bool
    reads_first: bool  # and does not only read back what it has set
    sets: bool


def _mentions(code: CodeType) -> Iterator[_Mention]:
    """Yields the globals and attributes named in a function or in the functions inside it."""
    uses: dict[tuple[str, bool], list[bool]] = {}
    for step in dis.get_instructions(code):
        if step.opcode in dis.hasname:
            sets = step.opname.startswith("STORE")
            uses.setdefault((step.argval, step.opname.endswith("GLOBAL")), []).append(sets)
        elif isinstance(step.argval, CodeType):
            yield from _mentions(step.argval)
        elif step.opname == "LOAD_CONST" and isinstance(step.argval, str):  # as for `getattr`
            uses.setdefault((step.argval, False), []).append(False)
    yield from (_Mention(*key, not found[0], any(found)) for key, found in uses.items())


def _attribute_tables(owner: object) -> tuple[list[Mapping[str, Any]], list[Mapping[str, Any]]]:
    """Returns the object's own attribute tables, and those of its classes."""
    if isinstance(owner, ModuleType):
        return [] if _is_library(owner.__name__) else [vars(owner)], []
    if isinstance(owner, type):
        return [], list(map(vars, owner.__mro__))
    own: list[Mapping[str, Any]] = [vars(owner)] if hasattr(owner, "__dict__") else []
    if isinstance(owner, nn.Module):
        tables = parameters_of(owner), buffers_of(owner), children_of(owner)
        own += [table for table in tables if isinstance(table, dict)]  # a scripted one's are not
    return own, list(map(vars, type(owner).__mro__))


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES

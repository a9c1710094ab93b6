"""PPO whose minibatches are whole rows, for any model that gives the same results on them."""

import functools
from typing import Any

import torch
from torch import Tensor

from fastrnn._rl.adapters import is_defined_with, is_users, never_calls_its_base
from fastrnn._rl.graphs import CudaGraph
from fastrnn.rsl_rl import _models, _storage, _versions
from fastrnn.rsl_rl._memory import Memory, told
from fastrnn.rsl_rl._update import Stock, Update


class PPO(_versions.PPO):
    """rsl_rl's PPO, with recurrent layers that train on whole rows and no padding.

    It takes the arguments of rsl_rl's class. A minibatch is `[steps, envs, F]`, with one state of
    `[layers, envs, H]` for its first step. If your model or your update loop needs rsl_rl's padded
    episodes, it gets them, and only the recurrent layer skips the padding.

    Args:
        cuda_graph: whether each gradient step is a CUDA graph, from rsl_rl 5 on. With `"auto"`, a
            step that cannot be captured runs eagerly. With True, that is an error.

    Example:
        From rsl_rl 3.3 on, name it in the configuration of rsl_rl's own runner:

        >>> from rsl_rl.runners import OnPolicyRunner
        >>> train_cfg["algorithm"]["class_name"] = "fastrnn.rsl_rl:PPO"
        >>> runner = OnPolicyRunner(env, train_cfg)
    """

    _cuda_graph: CudaGraph = "auto"

    def __init__(self, *args: Any, cuda_graph: CudaGraph = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._use_graphs(cuda_graph)
        self._serve()

    def init_storage(self, *args: Any, **kwargs: Any) -> None:
        """Adapts the storage that rsl_rl 3.1 and earlier create after the algorithm.

        :meta private:
        """
        super().init_storage(*args, **kwargs)
        self._serve()

    @functools.cached_property
    def _judge(self) -> _models.Judge:
        return _models.Judge()

    def _use_graphs(self, mode: CudaGraph) -> None:
        self._cuda_graph, self._graphed_update = mode, Update(mode, torch.device(self.device))

    def compute_returns(self, *args: Any, **kwargs: Any) -> Any:
        """Reports a user's `update` that never calls ours, since this runs before every update.

        :meta private:
        """
        if _versions.HAS_OUR_STEP and never_calls_its_base(self, "update"):
            self._graphed_update.steps.refuse("expected rsl_rl's own update, found another")
        return super().compute_returns(*args, **kwargs)

    def _serve(self) -> None:
        # A subclass keeps rsl_rl's storage, since it may read the states of any step.
        is_lean = _models.serve_memories(self) and not is_users(self)
        if is_lean and type(self.storage) is _versions.RolloutStorage:
            self.storage.__class__ = _storage.LeanStorage

    def update(self, *args: Any, **kwargs: Any) -> Any:
        memories = _models.serve_memories(self)  # again, since a layer may have been replaced
        users = _models.has_users_code(_models.models(self))
        stock = functools.partial(super().update, *args, **kwargs)
        with self._graphed_update.on_the_last_stream():
            takes_rows = bool(memories) and self._takes_rows(memories, masked=users)
            objection = self._objection(stock, memories, takes_rows)
        if not (objection := self._graphed_update.agreed(self, objection)):
            return self._graphed_update.run(self, stock, memories)
        if self._cuda_graph is True or (memories and _versions.HAS_OUR_STEP):
            self._graphed_update.steps.refuse(objection)
        if takes_rows:
            with _storage.giving_rows(self.storage, memories, masked=users):
                return stock()
        result = stock()
        for memory in memories:
            if not memory.has_trained and next(memory.parameters()).requires_grad:
                memory.leave_padding("expected a call of the memory's forward, found none")
        return result

    def _objection(self, stock: Stock, memories: list[Memory], takes_rows: bool) -> str | None:
        """Returns why rsl_rl must take the gradient steps itself, or None."""
        if not _versions.HAS_OUR_STEP:
            return "expected rsl_rl 5 or later, found an older one"
        if not memories:
            return "expected a model with a memory that fastrnn serves, found none"
        if not takes_rows:
            return "its models, its loop or RND need padded episodes, whose number varies"
        return self._graphed_update.objection(self, stock, memories)

    def _takes_rows(self, memories: list[Memory], masked: bool) -> bool:
        """Tells whether the update learns the same from whole rows as from padded episodes."""
        if not is_defined_with(super().update, _versions.PPO):
            return False
        if self.symmetry or (self.rnd and _versions.RND_LEARNS_PADDING):
            return False
        if not _storage.has_rows(self.storage):
            return False

        def padded() -> list[Tensor]:
            batches = _storage.example(self.storage).recurrent_mini_batch_generator(1, 1)
            return _versions.evaluate(self, next(batches))

        def whole() -> list[Tensor]:
            with told(memories) as tell:
                batches = _storage.minibatches(_storage.example(self.storage), tell, masked, 1, 1)
                return _versions.evaluate(self, next(batches))

        return not self._judge.discrepancy(_models.models(self), padded, whole)

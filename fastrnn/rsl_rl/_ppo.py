"""PPO, whose minibatches are whole rows wherever its models cannot tell the difference."""

import functools
from typing import Any

import torch
from torch import Tensor

from fastrnn.rsl_rl import _models, _storage, _versions
from fastrnn.rsl_rl._memory import Memory, told


class PPO(_versions.PPO):
    """rsl_rl's PPO, with recurrent layers that train on whole rows and no padding.

    rsl_rl's own `update` is handed whole rows. A loop of the user's, or a model that computes
    something else from whole rows, is handed rsl_rl's padded episodes, and the memory joins them.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._serve()

    def init_storage(self, *args: Any, **kwargs: Any) -> None:
        """Called up to rsl_rl 3.1, which constructs an algorithm without its storage."""
        super().init_storage(*args, **kwargs)
        self._serve()

    @functools.cached_property
    def _judge(self) -> _models.Judge:
        return _models.Judge()

    def _serve(self) -> None:
        # A subclass keeps rsl_rl's storage, since it may read the states of any step.
        is_lean = _models.serve_memories(self) and not _models.is_users(self)
        if is_lean and type(self.storage) is _versions.RolloutStorage:
            self.storage.__class__ = _storage.LeanStorage

    def update(self, *args: Any, **kwargs: Any) -> Any:
        memories = _models.serve_memories(self)  # again, since a layer may have been replaced
        users = _models.has_users_code(_models.models(self))
        if memories and self._takes_rows(memories, masked=users):
            # As padding does, this keeps a model that writes to its input from the rollout.
            source = _storage.map_steps(self.storage, torch.clone) if users else self.storage
            with told(memories) as tell:
                rows = functools.partial(_storage.minibatches, source, tell, users)
                with _models.replaced(self.storage, recurrent_mini_batch_generator=rows):
                    return super().update(*args, **kwargs)
        result = super().update(*args, **kwargs)
        for memory in memories:
            if not memory.has_trained and next(memory.parameters()).requires_grad:
                memory.leave_padding("expected a call of the memory's forward, found none")
        return result

    def _takes_rows(self, memories: list[Memory], masked: bool) -> bool:
        """Whether the update learns from whole rows what it would from padded episodes."""
        if not _models.is_defined_with(super().update, _versions.PPO):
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

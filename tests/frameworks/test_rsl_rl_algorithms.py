"""Algorithms, storages and runners of the user's, on the installed rsl_rl."""

import pytest
import rsl_rl.algorithms
import rsl_rl.runners
import torch
from rsl_rl.storage import RolloutStorage
from rsl_rl.utils import unpad_trajectories

import fastrnn.rsl_rl
from benchmarks.frameworks.with_rsl_rl import MAJOR
from fastrnn.rsl_rl._versions import RESOLVES_MODULES, SAVED_STATES, STATE
from tests.frameworks.checks import assert_declines, assert_learns_as_stock
from tests.frameworks.rsl_rl_runs import ROWS, build, memory, training

pytestmark = pytest.mark.filterwarnings("error:fastrnn leaves")


@pytest.fixture(params=["ours", "rsl_rl's"])
def training_with(request, monkeypatch):
    """Trains a subclass of our algorithm or of rsl_rl's, beside the same subclass of rsl_rl's."""

    def make(mixin, algorithm="PPO"):
        def train(ours):
            derives = ours and request.param == "ours"
            base = getattr(fastrnn.rsl_rl if derives else rsl_rl.algorithms, algorithm)
            kind = type(algorithm, (mixin, base), {"__module__": __name__})
            if RESOLVES_MODULES:
                return training(algorithm, settings={"class_name": kind})(ours and not derives)
            for name in ("on_policy_runner", "distillation_runner"):  # where `eval` looks
                if module := getattr(rsl_rl.runners, name, None):
                    monkeypatch.setattr(module, algorithm, kind, raising=False)
            return training(algorithm)(ours and not derives)

        return train

    return make


class AddingALoss:
    """Also predicts the next observation within an episode, which it finds by the masks."""

    def update(self):
        for batch in self.storage.recurrent_mini_batch_generator(self.num_mini_batches, 1):
            if MAJOR >= 5:
                seen, states, masks = batch.observations, batch.hidden_states, batch.masks
            else:
                seen, (states, masks) = batch[0], batch[-2:] if MAJOR >= 3 else batch[-3:-1]
            x = seen["policy"] if MAJOR >= 3 else seen
            following = torch.cat([x[1:] * masks[1:, :, None], torch.zeros_like(x[:1])])
            latent = (self.actor.rnn if MAJOR >= 4 else self.policy.memory_a)(x, masks, states[0])
            self.optimizer.zero_grad()
            (latent[..., :5] - unpad_trajectories(following, masks)).square().mean().backward()
            self.optimizer.step()
        return super().update()


def test_a_loss_of_the_users_gets_stocks_padded_episodes(training_with, calls):
    assert_learns_as_stock(training_with(AddingALoss))
    assert calls == [ROWS] * 3 * (2 + 2 * 2 * 2)


class ReadingTheStates:
    def process_env_step(self, *arguments):
        result = super().process_env_step(*arguments)
        if saved := getattr(self.storage, SAVED_STATES[0]):
            step = self.storage.step - 1
            self.storage.rewards[step] += saved[0][step].mean((0, 2))[:, None]
        return result


def test_an_algorithm_of_the_users_may_read_the_state_of_any_step(training_with, calls):
    assert_learns_as_stock(training_with(ReadingTheStates))
    assert set(calls) == {ROWS}


class Remembering:
    """Keeps the actor's memory across the ends of episodes, as for meta-learning."""

    def process_env_step(self, *arguments):
        own = self.actor.rnn if MAJOR >= 4 else self.policy.memory_a
        kept = tuple(part.clone() for part in getattr(own, STATE))
        result = super().process_env_step(*arguments)
        own.reset(None, kept)
        return result


def test_an_algorithm_that_keeps_memory_across_episodes_keeps_its_padding(training_with):
    assert_declines(training_with(Remembering), "to start from a state of zeros", tolerance=1e-5)


@pytest.mark.parametrize("from_step", [0, 13])
def test_memory_may_be_kept_by_code_outside_the_algorithm_from_any_step_on(from_step):
    def remember(runner):
        step, steps = runner.alg.process_env_step, iter(range(100))

        def process_env_step(*arguments):
            kept = tuple(part.clone() for part in getattr(memory(runner), STATE))
            result = step(*arguments)
            if next(steps) >= from_step:
                memory(runner).reset(None, kept)
            return result

        runner.alg.process_env_step = process_env_step

    assert_declines(training(then=remember), "to start from a state of zeros", tolerance=1e-5)


def test_episodes_in_another_order_than_their_rows_keep_their_padding():
    x, state = torch.randn(4, 3, 5), tuple(torch.zeros(2, 1, 3, 8))
    masks = torch.arange(4)[:, None] < torch.tensor([1, 4, 3])
    with pytest.warns(UserWarning, match="whole episodes in the order of their rows"):
        ours = memory(build(True))(x, masks, state)
    torch.testing.assert_close(ours, memory(build(False))(x, masks, state))


class Reversing(RolloutStorage):
    def recurrent_mini_batch_generator(self, *arguments):
        return reversed(list(super().recurrent_mini_batch_generator(*arguments)))

    def generator(self):
        return reversed(list(super().generator()))


def reverse(runner):
    runner.alg.storage.__class__ = Reversing


def test_a_storage_of_the_users_makes_the_minibatches(calls):
    assert_learns_as_stock(training(then=reverse))
    assert set(calls) == {ROWS}


def test_a_storage_of_the_users_makes_the_students_steps():
    train = training("Distillation", then=reverse)
    assert_declines(train, "expected the storage's generator", tolerance=1e-5)


def test_an_update_that_is_patched_into_rsl_rl_gets_padded_episodes(monkeypatch):
    stock = rsl_rl.algorithms.PPO.update

    def update(self):
        (batch,) = self.storage.recurrent_mini_batch_generator(1, 1)
        self.max_grad_norm = 1 / len((batch.observations if MAJOR >= 5 else batch[0])[0])
        return stock(self)

    monkeypatch.setattr(rsl_rl.algorithms.PPO, "update", update)
    assert_learns_as_stock(training())


def test_a_memory_that_is_patched_in_rsl_rl_keeps_its_patch(monkeypatch, calls):
    kind = fastrnn.rsl_rl._versions.Memory
    stock = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **named: stock(*args, **named).tanh())
    assert_learns_as_stock(training())
    assert set(calls) == {ROWS}


def test_a_distillation_loss_of_the_users_is_taken_for_each_step(calls):
    def use_norm(runner):
        runner.alg.loss_fn = lambda actions, targets: (actions - targets).norm()

    assert_learns_as_stock(training("Distillation", then=use_norm))
    assert set(calls) == {(4, 6, 5)}


class Annealing:
    def update(self):
        self.optimizer.param_groups[0]["lr"] *= 0.5
        return super().update()


def test_a_distillation_of_the_users_is_served(training_with, calls):
    assert_learns_as_stock(training_with(Annealing, "Distillation"))
    assert set(calls) == {(4, 6, 5)}


def test_an_algorithm_that_does_not_derive_from_rsl_rls_is_served(calls):
    members = dict(vars(rsl_rl.algorithms.PPO))
    del members["__dict__"], members["__weakref__"]

    def use_a_copy(runner):
        algorithm = build(False).alg
        algorithm.__class__ = type("Copied", (), members)
        runner.alg = algorithm

    assert_learns_as_stock(training(then=use_a_copy))
    assert set(calls) == {ROWS}

import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrnn._rl.rollout import Rollout

CPU = torch.device("cpu")


@given(*[st.integers(1, 12)] * 4)
def test_each_transition_counts_once_in_a_sequence_of_one_environment(steps, envs, length, count):
    counted = []
    rollout = Rollout(steps, envs, length, CPU)
    for batch in map(rollout.minibatch, rollout.shuffled(count)):
        weight = torch.stack([batch.mean(row) for row in torch.eye(len(batch.positions))])
        real = weight > 0
        torch.testing.assert_close(weight[real], torch.ones(real.sum()) / real.sum())
        assert torch.equal(batch.without_padding(torch.ones(len(real), 1))[:, 0], real.float())
        for sequence, kept in zip(batch.positions.split(length), real.split(length), strict=True):
            assert sequence[kept].tolist() == list(range(sequence[0], steps * envs, envs)[:length])
        counted += batch.positions[real].tolist()
    assert sorted(counted) == list(range(steps * envs))


def test_ten_sequences_in_three_minibatches_in_a_new_order():
    rollout = Rollout(4, 10, 4, CPU)
    first, second = (
        [rollout.minibatch(part).positions.tolist() for part in rollout.shuffled(3)]
        for _ in range(2)
    )
    assert [len(batch) for batch in first] == [16, 12, 12]
    assert first != second

import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrnn._rl.windows import Windows

CPU = torch.device("cpu")


@given(*[st.integers(1, 12)] * 4)
def test_each_transition_counts_once_in_a_window_of_one_environment(steps, envs, length, count):
    counted = []
    windows = Windows(steps, envs, length, CPU)
    for batch in map(windows.minibatch, windows.shuffled(count)):
        weight = torch.stack([batch.mean(row) for row in torch.eye(len(batch.positions))])
        real = weight > 0
        torch.testing.assert_close(weight[real], torch.ones(real.sum()) / real.sum())
        assert torch.equal(batch.without_padding(torch.ones(len(real), 1))[:, 0], real.float())
        for window, kept in zip(batch.positions.split(length), real.split(length), strict=True):
            assert window[kept].tolist() == list(range(window[0], steps * envs, envs)[:length])
        counted += batch.positions[real].tolist()
    assert sorted(counted) == list(range(steps * envs))


def test_ten_sequences_in_three_minibatches_in_a_new_order():
    windows = Windows(4, 10, 4, CPU)
    first, second = (
        [windows.minibatch(part).positions.tolist() for part in windows.shuffled(3)]
        for _ in range(2)
    )
    assert [len(batch) for batch in first] == [16, 12, 12]
    assert first != second

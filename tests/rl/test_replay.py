import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrnn._rl.replay import Replay, Window

ROWS = 2


@given(
    st.integers(0, 5),
    st.integers(1, 4),
    st.integers(0, 6),
    st.lists(st.sampled_from([0] * 12 + [1, 3, 7, 30]), max_size=60),
)
def test_windows_are_consecutive_in_the_ring_and_start_from_their_state(
    burn_in, length, spare, log
):
    """In the log, 0 is a step of the agent's, and any other number a demonstration's steps.

    The state is the count of steps of the agent, or of the demonstration.
    """
    window, size = Window(burn_in, length), burn_in + 2 * length + spare
    zeros = {"policy": [torch.zeros(1, ROWS, 1)]}
    replay, history, own = Replay(size, ROWS, window, zeros, torch.device("cpu")), [], 0
    for number, steps in enumerate(log, 1):
        if steps:
            kept = min(steps, size)
            history += [(number, step, kept) for step in range(kept - steps, kept)]
            replay.add_demonstration(steps, lambda s: {"policy": [s.states["policy"][0] + length]})
        else:
            if replay.at_window_start():
                replay.keep_states({"policy": [torch.full((1, ROWS, 1), own)]})
            replay.add_step()
            history.append((0, own, 10**9))
            own += 1

        ring = {i % size: step for i, step in enumerate(history)}
        trained = set()
        if replay:
            positions, states = replay.sample(replay.draw(1, 400)[0].unique())
            assert len(positions) == len(replay) * ROWS
            assert (positions % ROWS == positions[:, :1] % ROWS).all()
            for places, state in zip(positions // ROWS, states["policy"][0].flatten(), strict=True):
                found = [ring[place] for place in places.tolist()]
                source, first, count = found[0]
                assert found == [(source, (first + i) % count, count) for i in range(window.steps)]
                assert state == first
                trained.update(found[burn_in:-1])
        if steps:
            assert trained >= set(history[-kept:])
        held = {step for source, step, _ in ring.values() if not source}
        whole = [w for w in range(0, own, length) if {w, w + window.steps - 1} <= held]
        expected = {w + burn_in + i for w in whole for i in range(length)}
        assert {step for source, step, _ in trained if not source} == expected

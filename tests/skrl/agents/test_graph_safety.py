"""Whatever works eagerly goes on working under "auto", in the memory that it took."""

import gc
import itertools
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fastrnn._rl.graphs import Graphs, on_host
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.graphs.cuda import forbidding_sync
from fastrnn._rl.graphs.host import NotCapturable
from fastrnn._rl.graphs.watch import Watch
from tests.skrl.graphs import DEVICE, ON_A_GPU, capturing, watched

pytestmark = ON_A_GPU


def on_another_thread(action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


class Faulty(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(3, device=DEVICE)
        self.total, self.calls, self._calls = torch.zeros(3, device=DEVICE), 0, 0
        self.seen, self.counter = [], itertools.count(1)
        self.register_buffer("links", torch.eye(3).to_sparse().to(DEVICE), persistent=False)
        self.first = torch.zeros(1, dtype=torch.long, device=DEVICE)
        with torch.inference_mode():
            self.latest = torch.zeros(3, device=DEVICE)

    def sound(self, x):
        noise = torch.rand_like(x)
        noise[1] = 1  # a whole row is filled on the device
        noise[0, 0].fill_(1)
        return self.total.add_(self.norm(x)[0] + noise.sum(0)).clone()

    def reads(self, x):
        return self.sound(x) * x.max().item()

    def selects(self, x):
        return self.sound(x) + x[x > 0].sum()

    def uploads(self, x):
        return self.sound(x) + torch.tensor([1.0, 2, 3], device=DEVICE)

    def sets_an_element(self, x):
        self.total[0].copy_(torch.tensor(1.0))  # `total[0] = 1`, up to torch 2.14
        return self.sound(x)

    def sets_by_index(self, x):
        self.total.index_put_((self.first,), torch.tensor(1.0))
        return self.sound(x)

    def counts(self, x):
        self.calls += 1
        return self.sound(x) * (self.calls > 6)

    def counts_in_private(self, x):
        self._calls += 1
        return self.sound(x) * self._calls

    def counts_unseen(self, x):
        self._calls += 1
        return self.sound(x) * (self._calls > 6)

    def keeps_a_list(self, x):
        self.seen.append(len(x))
        return self.sound(x) * (len(self.seen) > 6)

    def rebinds(self, x):
        self.total = self.total + x[0]
        return self.total

    def is_sparse(self, x):
        return self.sound(x) + self.links.values()

    def needs_inference_mode(self, x):
        return self.latest.copy_(self.sound(x)).clone()

    def fails_when_watched(self, x):
        self.total[:2].add_(1)  # which overlaps what is written next
        y = self.sound(x)
        assert not watched()
        return y

    def fails_in_comparison(self, x):
        y = self.sound(x)
        if next(self.counter) == 4 and self.graphed:
            raise torch.OutOfMemoryError("no room")
        return y

    def differs_in_capture(self, x):
        return self.sound(x) + float(capturing())

    def fails_in_capture(self, x):
        return self.sound(x) + (x.sum().item() if capturing() else 0)

    def has_company(self, x):
        on_another_thread(lambda: torch.rand(1, device=DEVICE))
        assert not capturing(), "torch 2.11 would have raised in that thread"
        return self.sound(x)


def call_nine_times(method, mode):
    torch.manual_seed(0)
    model, graphs = Faulty(), Graphs(mode, DEVICE)
    model.graphed = bool(mode)

    def conditions():
        held = Conditions()
        held.add_modules([model])
        return held

    with torch.inference_mode():
        inputs = torch.randn(9, 4, 3, device=DEVICE)
        results = [graphs.call("it", conditions, getattr(model, method), x) for x in inputs]
    return results, model.state_dict(), model.total, torch.rand(3, device=DEVICE)


def test_a_capture_leaves_state_and_random_numbers_as_they_were(replays):
    outcomes = [call_nine_times("sound", mode) for mode in (True, False)]
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert len(replays) == 6


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("reads", r"test_graph_safety.py:\d+ reads from the device"),
        ("selects", "reads from the device"),
        ("uploads", "from the host's data|between devices|waits for the device"),
        ("sets_an_element", r"test_graph_safety.py:\d+ copies from the host"),
        ("sets_by_index", "copies from the host"),
        ("counts", "each call sets 'calls' anew"),
        ("counts_in_private", r"mul.* at .*test_graph_safety.py:\d+ gets another number"),
        ("counts_unseen", "each call sets '_calls' anew"),
        ("keeps_a_list", "each call sets 'seen' anew"),
        ("rebinds", "add.* gets another number or tensor"),
        ("is_sparse", "watching it failed with"),
        ("needs_inference_mode", "watching it failed with RuntimeError: .*inference tensor"),
        ("fails_when_watched", "watching it failed with AssertionError"),
        ("fails_in_comparison", "capture failed with OutOfMemoryError"),
        ("differs_in_capture", "first replay differs"),
        ("fails_in_capture", "capture failed with"),
        ("has_company", "another thread, draws .* a torch.Generator of its own"),
    ],
)
def test_what_cannot_be_captured_runs_eagerly_after_one_warning(replays, method, cause):
    with pytest.warns(match=cause) as caught:
        found = call_nine_times(method, "auto")
    assert (sum("CUDA graph" in str(each.message) for each in caught), replays) == (1, [])
    torch.testing.assert_close(found, call_nine_times(method, False), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=cause):
        call_nine_times(method, True)


def run(graphs, function, calls=4, name="it", rows=2):
    for _ in range(calls):
        graphs.call(name, Conditions, function, torch.ones(rows, device=DEVICE))


@pytest.mark.parametrize("earlier_calls", range(4))
@pytest.mark.filterwarnings("error")
def test_a_functions_own_error_is_not_blamed_on_graphs(replays, earlier_calls):
    graphs = Graphs("auto", DEVICE)
    run(graphs, torch.neg, earlier_calls)
    with pytest.raises(ZeroDivisionError) as caught:
        run(graphs, lambda x: 1 / 0, 1)
    assert caught.value.__context__ is None
    run(graphs, torch.neg)
    assert replays


def test_no_all_reduce_is_ever_repeated(tmp_path):
    sums = []

    def all_reduce(x):
        # Kept: gloo's thread would need the GIL to free it, while the group's end holds that.
        sums.append(torch.distributed.all_reduce(x, async_op=True))
        sums[-1].wait()

    def step(x):
        on_host(lambda: all_reduce(x))
        assert not watched()

    store = (tmp_path / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
    try:
        with pytest.raises(AssertionError):
            run(Graphs("auto", DEVICE), step, 2)
    finally:
        torch.distributed.destroy_process_group()
    assert len(sums) == 2


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda device: torch.rand(()), "not on"),
        (lambda device, kept=torch.zeros(()): kept.neg_(), "not on"),  # noqa: B008
        (lambda device: torch.empty(2, device=device).copy_(torch.ones(2)), "copies from the host"),
    ],
    ids=["draws", "keeps", "fills a tensor"],
)
def test_the_hosts_own_work_is_an_obstacle(work, cause):
    watch = Watch(DEVICE)
    watch.observe(lambda: torch.ones(()) * 2)  # a constant is the same in every replay
    assert watch.cause is None
    watch.observe(lambda: work(DEVICE))
    assert cause in watch.cause


def test_captures_stop_while_a_setting_keeps_changing(replays):
    graphs, x = Graphs(True, DEVICE), torch.ones(2, device=DEVICE)
    with pytest.warns(match="an argument keeps changing"):  # noqa: PT031
        for factor in range(8):
            replays.clear()
            for _ in range(20):
                assert graphs.call("it", Conditions, torch.mul, x, factor)[0] == factor
    assert not replays
    for _ in range(20):
        graphs.call("it", Conditions, torch.mul, x, factor)
    assert replays


def test_only_this_threads_waits_count():
    def wait():
        torch.ones(1, device=DEVICE).item()

    with forbidding_sync():
        on_another_thread(wait)
    with pytest.warns(match="not ours"), forbidding_sync():
        on_another_thread(lambda: warnings.warn("not ours", stacklevel=1))
    with pytest.raises(NotCapturable, match=r"waits .*test_graph_safety.py:\d+"), forbidding_sync():
        wait()


@pytest.mark.parametrize("shared", [False, True])
def test_nothing_is_captured_while_another_thread_draws_from_the_default_generator(replays, shared):
    graphs, generator = Graphs("auto", DEVICE), None if shared else torch.Generator(DEVICE)

    def step(x):
        if not capturing():
            on_another_thread(lambda: torch.rand(1, device=DEVICE, generator=generator))
        return -x

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(graphs, step)
        run(graphs, torch.neg, name="another")
    assert (len(caught), len(replays)) == ((1, 0) if shared else (0, 2))


def test_going_back_to_a_random_state_is_not_taken_for_another_thread():
    def step():
        x = torch.ones(4, device=DEVICE, requires_grad=True)
        checkpoint(torch.dropout, x, 0.5, True, use_reentrant=False).sum().backward()

    step()
    watch = Watch(DEVICE)
    watch.observe(step)
    assert watch.cause is None


def graph_pools():
    """The pools that hold memory, but the allocator's own."""
    gc.collect()
    torch.cuda.empty_cache()
    return {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()} - {(0, 0)}


def test_a_functions_graphs_share_a_pool_that_never_stands_beside_an_eager_call_of_theirs():
    run(Graphs(True, DEVICE), torch.neg)  # for the lasting pool of workspaces
    graphs, earlier, beside = Graphs(True, DEVICE), graph_pools(), set()

    def step(x):
        if not capturing():
            snapshot = torch.cuda.memory_snapshot()
            beside.update(each["segment_pool_id"] for each in snapshot if each["active_size"])
        return -x

    run(graphs, step)
    (first,) = graph_pools() - earlier
    for rows in (3, 2) * 4:  # as with minibatches of two sizes
        run(graphs, step, 1, rows=rows)
    (second,) = graph_pools() - earlier
    assert beside <= {(0, 0), *earlier}
    assert second != first  # torch asserts that a pool that is joined is in use


def test_a_failed_capture_holds_no_memory_when_the_eager_call_runs():
    run(Graphs(True, DEVICE), torch.neg)
    graphs, earlier, held, found = Graphs("auto", DEVICE), graph_pools(), weakref.WeakSet(), []

    def step(x):
        y = -x
        if capturing():
            held.add(y)
            raise torch.OutOfMemoryError("no room")
        if next(calls) == 5:
            found.append((len(held), sys.exc_info()[0], graph_pools() - earlier))
        return y

    calls = itertools.count(1)
    run(graphs, torch.neg, name="another")
    with pytest.warns(match="no room"):
        run(graphs, step)
    assert found == [(0, None, set())]


def test_no_copy_of_the_weights_is_made_on_the_device(replays):
    graphs = Graphs(True, DEVICE)
    run(graphs, torch.neg, name="another")  # for the lasting workspaces of cuBLAS
    weights = torch.zeros(10**7, device=DEVICE)  # larger than any workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run(graphs, lambda x: weights.add_(x[0])[0])
    assert len(replays) == 2
    assert torch.cuda.max_memory_allocated() - before < weights.nbytes

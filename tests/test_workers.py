"""The layers in other processes: fresh, forked, distributed, and short of memory."""

import pytest

from tests.processes import python

DIGEST = """
import hashlib, torch
from tests.oracle import CELLS, Problem
torch.set_num_threads(2)
digest = hashlib.sha256()
for cell in CELLS:
    for sizes in ((9, 70, 17, 50), (9, 3, 17, 300)):  # threads share the rows, and the units
        for result in Problem(cell, *sizes, options={"num_layers": 2}).solve("cpu").values():
            digest.update(result.detach().numpy().tobytes())
print(digest.hexdigest())
"""


def test_another_process_gives_the_same_bits(capsys):
    exec(DIGEST, {})
    assert python("-c", DIGEST).stdout == capsys.readouterr().out


FORK = """
import multiprocessing, sys, torch, fastrnn
torch.set_num_threads(2)
torch.set_grad_enabled(False)

def run_in_a_fork(layer, x):
    expected = type(layer).__bases__[-1].forward(layer, x)[0].numpy()  # starts torch's threads
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int(abs(layer(x)[0].numpy() - expected).max() > 1e-5)), daemon=True
    )
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0, worker.exitcode
    layer(x)

for _ in range(2):  # before the parent has loaded the kernels, and after
    run_in_a_fork(fastrnn.GRU(64, 128), torch.randn(8, 64, 64))
run_in_a_fork(fastrnn.LSTM(32, 256), torch.randn(2, 1024, 32))  # torch fills this state on threads
"""


def test_a_worker_forked_after_the_threads_have_started():
    python("-c", FORK)


DISTRIBUTED = """
import os, sys, torch, torch.distributed as dist
from tests.oracle import by_episode, pair
rank = int(os.fork() == 0)
dist.init_process_group("gloo", store=dist.FileStore(sys.argv[1], 2), rank=rank, world_size=2)
for cell in ("lstm", "gru"):
    ours, theirs = pair(cell, num_layers=2)
    model = torch.nn.parallel.DistributedDataParallel(ours, gradient_as_bucket_view=cell == "gru")
    for _ in range(3):
        x, done = torch.randn(2, 5, 3, 4), torch.rand(2, 5, 3) < 0.3
        model(x[rank], done=done[rank])[0].square().mean().backward()
        both = torch.cat([by_episode(theirs, x[i], done=done[i])[0] for i in range(2)])
        both.square().mean().backward()
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (ours, theirs)))
        for layer in (ours, theirs):
            torch.optim.SGD(layer.parameters(), lr=1).step()
            layer.zero_grad()
dist.barrier()
dist.destroy_process_group()
sys.exit(0 if rank else os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.slow
def test_distributed_data_parallel_averages_the_gradients(tmp_path):
    python("-c", DISTRIBUTED, tmp_path / "store", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")


STARVED = """
import resource, torch, fastrnn
layer, x = fastrnn.LSTM(1024, 1024), torch.randn(16, 8, 1024)

def solve():
    return torch.autograd.grad(layer(x)[0].sum(), layer.weight_hh_l0)[0]

expected, failures = solve(), set()
soft, hard = resource.getrlimit(resource.RLIMIT_AS)
for spare in range(0, 1 << 30, 1 << 22):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare + (1 << 19), hard))
    try:
        found = solve()
        break
    except (MemoryError, RuntimeError) as error:
        assert isinstance(error, MemoryError) or "allocate" in str(error), error
        failures.add(type(error).__name__)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
assert torch.equal(found, expected)
print(*sorted(failures))
"""


def test_out_of_memory_is_an_error_that_a_later_call_survives():
    """Torch's allocations fail in turn, and so does the kernels' scratch memory."""
    output = python("-c", STARVED, MALLOC_MMAP_THRESHOLD_=1 << 16, MALLOC_ARENA_MAX=1).stdout
    assert output.split() == ["MemoryError", "RuntimeError"]

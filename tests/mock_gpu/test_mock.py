"""The mock gives the CPU's values, and refuses what a GPU would refuse or get wrong."""

import copy

import pytest
import torch

from tests import mock_gpu

pytestmark = [pytest.mark.device, pytest.mark.skipif(not mock_gpu.RUNNING, reason="for the mock")]


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        function()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            return graph, function()


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_torchs_layers_give_the_cpus_values_and_gradients(kind):
    layer, x, outcomes = kind(3, 5, 2), torch.randn(4, 2, 3), []
    for device in ("cpu", "cuda"):
        moved = copy.deepcopy(layer).to(device)
        out, _ = moved(x.to(device))
        outcomes.append((out, torch.autograd.grad(out[out > 0].sum(), list(moved.parameters()))))
    torch.testing.assert_close(*outcomes, check_device=False)


def test_a_replay_draws_what_eager_calls_and_the_cpu_draw():
    graph, drawn = captured(lambda: torch.randn(3, device="cuda"))
    torch.manual_seed(5)
    found = [torch.randn(3, device="cuda"), *((graph.replay(), drawn.clone())[1] for _ in "ab")]
    torch.testing.assert_close(found, [torch.randn(3) for _ in found], check_device=False)


def test_a_capture_computes_nothing_and_a_replay_runs_no_python():
    total, calls = torch.zeros(1, device="cuda"), []
    graph, _ = captured(lambda: calls.append(total.add_(len(calls) + 1)))
    assert total.item() == 1
    graph.replay()
    graph.replay()
    assert (total.item(), len(calls)) == (5, 2)


def test_a_replay_that_reads_a_freed_tensor_fails():
    held = [torch.ones(2, device="cuda")]
    graph, _ = captured(lambda: -held[0])
    held.clear()
    with pytest.raises(RuntimeError, match="uses a freed tensor"):
        graph.replay()


def test_a_replay_that_uses_a_freed_workspace_fails():
    x = torch.ones(2, 2, device="cuda")
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    before, stream = torch.cuda.memory_allocated(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x @ x
    if torch.cuda.memory_allocated() == before:
        pytest.skip("this torch keeps no workspace between products")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        x @ x
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    with pytest.raises(RuntimeError, match="workspace uses freed memory"):
        graph.replay()


def test_tensors_of_two_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")

"""All that the mock changes in torch, Triton and fastrnn."""

import atexit
import ctypes
import os
import time
from pathlib import Path

import torch

from tests import mock_gpu
from tests.mock_gpu import build


def adapt_torch(torch):
    from tests.mock_gpu import cells  # noqa: F401

    ctypes.CDLL(str(Path(os.environ["TRITON_LIBCUDA_PATH"], build.VALUES)))
    # torch aborts if Python ends while autograd's thread still frees a backward's tensors.
    atexit.register(time.sleep, 0.2)
    # A replay runs backward's ops on its caller's thread, so every thread must round alike.
    torch.set_num_threads(1)
    torch.set_num_threads = lambda count: None
    # There is no cuDNN, but `flatten_parameters` lays the weights out as it would.
    torch._C._set_cudnn_enabled(False)
    torch._C._set_cudnn_enabled = lambda enabled: None
    torch.backends.cudnn.is_acceptable = lambda tensor: tensor.is_cuda
    torch._cudnn_rnn_flatten_weight = _flatten
    torch._C._jit_set_texpr_fuser_enabled(False)  # its kernels bypass the dispatcher
    torch.cuda._sleep = lambda cycles: None  # as does this one


def _flatten(weights, *settings):
    """Makes them views of one buffer: all the matrices, then the biases, with no padding."""
    ordered = sorted(weights, key=lambda weight: -weight.dim())
    buffer = torch.cat([weight.flatten() for weight in ordered])
    for weight, part in zip(ordered, buffer.split([w.numel() for w in ordered]), strict=True):
        weight.set_(part.view_as(weight))


def adapt_fastrnn(cuda):
    from tests import emulator

    compiler = emulator.HostCompiler()
    cuda.nvrtc.load = lambda: compiler
    cuda.card.LINKS_CUBLAS = build.DRIVER  # torch's library would lead past the mock
    emulator.connect_blas(mock_gpu.library())


def adapt_triton(interpreter):
    """Puts each launch on the stream, where the interpreter would copy to the host and wait."""
    from tests.interpreter import patch_the_language_once_a_launch

    patch_the_language_once_a_launch()
    executor, captured = interpreter.GridExecutor, []
    run = executor.__call__

    def launch(self, *arguments, **options):
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        if not any(tensor.is_cuda for tensor in tensors):
            return run(self, *arguments, **options)
        if not all(tensor.is_cuda for tensor in tensors):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        views, errors = list(map(_cpu_view, arguments)), []

        @ctypes.CFUNCTYPE(ctypes.c_bool)
        def work():
            try:
                with torch._C._DisableTorchDispatch(), torch.inference_mode():
                    run(self, *views, **options)
            except Exception as error:
                errors.append(error)
            return not errors

        if torch.cuda.is_current_stream_capturing():
            captured.append(work)  # a graph holds only its address
        memory = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
        stream, name = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), self.fn.__name__
        if status := mock_gpu.library().mock_launch(
            stream, name.encode(), work, memory, len(memory)
        ):
            raise errors[0] if errors else RuntimeError(f"Triton Error [CUDA]: {status}")

    executor.__call__ = launch


def _cpu_view(tensor):
    if not isinstance(tensor, torch.Tensor):
        return tensor
    storage = tensor.untyped_storage()
    cpu = torch.device("cpu")
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), cpu, storage.nbytes())
    with torch._C._DisableTorchDispatch():
        view = torch.empty(0, dtype=tensor.dtype, device=cpu)
        return view.set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())

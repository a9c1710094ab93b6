// What the mock driver asks of a device. Alone, it has one stream, on which work runs at once.
// tests/mock_gpu replaces these functions to give it CUDA's streams and graphs.
#pragma once

#include <cuda.h>

#include <functional>
#include <string>
#include <vector>

namespace emulator {

struct Work {
  std::string name;
  std::function<bool()> run;        // false if it has failed
  std::vector<const void*> memory;  // words among its arguments, some of which are addresses
};

CUresult launch(CUstream stream, Work work);
// A product in cuBLAS, on the handle's stream.
CUresult multiply(void* handle, Work work);
// True inside one of torch's own kernels, whose machine code is accepted and never run.
bool in_torch_kernel();

}  // namespace emulator

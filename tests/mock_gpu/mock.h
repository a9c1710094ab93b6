// What the parts of the mock GPU share.
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>
#include <string>

#include "emulator/driver.h"

namespace mock {

using emulator::Work;

// Guards the tables of memory and of captures. Work runs outside it, since some needs Python's
// lock.
std::unique_lock<std::recursive_mutex> lock();

// Keeps an error and its cause for `cudaGetLastError` and `cudaGetErrorString`.
cudaError_t fail(cudaError_t error, const std::string& cause);

// The thread's device, whose context it takes if it has none.
int bind_device();

struct Allocation {
  size_t bytes;
  int device;  // or kPinned
};
constexpr int kPinned = -1;
const Allocation* allocation_at(const void* address);

// Runs work at once, or adds it to the stream's capture. Work that has no `run` only counts.
cudaError_t submit(cudaStream_t stream, Work work);
bool is_capturing(cudaStream_t stream);
// Fails, and spoils the capture, if a capture forbids this thread calls such as `cudaMalloc`.
cudaError_t unsafe_in_capture(const char* call);

// torch's own kernels run inside one of these, to check their arguments and allocate their results.
// They write nothing. `values.cpp` computes the results afterwards.
struct TorchKernel {
  TorchKernel();
  ~TorchKernel();
  bool submitted_work() const;

 private:
  long before_;
};

}  // namespace mock

#define RETURN_IF_ERROR(call) \
  if (const cudaError_t error = call) return error

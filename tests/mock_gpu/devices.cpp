// CUDA's runtime: the cards, their memory, and errors.
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>

#include "mock.h"

extern "C" int mock_devices, mock_multiprocessors, mock_shared_limit;

namespace mock {
namespace {

constexpr int kDevices = 2;
constexpr size_t kTotalBytes = size_t(24) << 30;

thread_local cudaError_t last_error = cudaSuccess;
thread_local std::string last_cause;
// Never destroyed: torch frees memory while the process exits.
auto& allocations = *new std::map<const char*, Allocation>;

int arch() { return std::atoi(std::getenv("FASTRNN_MOCK_GPU")); }
int shared_bytes() {
  return (arch() == 75 ? 64 : arch() == 80 ? 163 : arch() / 10 == 9 ? 227 : 99) << 10;
}

void start() {
  static const bool started = cuInit(0) == CUDA_SUCCESS;
  mock_devices = kDevices, mock_shared_limit = shared_bytes();
}

cudaError_t allocate(void** address, size_t bytes, int device) {
  RETURN_IF_ERROR(unsafe_in_capture("an allocation"));
  if (bytes > kTotalBytes) return fail(cudaErrorMemoryAllocation, "out of memory");
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *address = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  const auto guard = lock();
  allocations[static_cast<char*>(*address)] = {bytes, device};
  return cudaSuccess;
}

// Inside one of torch's kernels, nothing is written.
cudaError_t copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  if (is_capturing(stream) && !(allocation_at(to) && allocation_at(from))) {
    RETURN_IF_ERROR(unsafe_in_capture("a copy of pageable memory"));
  }
  if (!emulator::in_torch_kernel()) {
    return submit(stream, {"a copy", [=] { return std::memmove(to, from, bytes); }, {to, from}});
  }
  return submit(stream, {"a copy"});
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock() {
  static auto& mutex = *new std::recursive_mutex;
  return std::unique_lock(mutex);
}

cudaError_t fail(cudaError_t error, const std::string& cause) {
  last_cause = cause + " (on the mock GPU)";
  return last_error = error;
}

int bind_device() {
  int device = 0;
  if (cuCtxGetDevice(&device)) cudaSetDevice(0);
  return device;
}

const Allocation* allocation_at(const void* address) {
  const auto guard = lock();
  const char* byte = static_cast<const char*>(address);
  auto after = allocations.upper_bound(byte);
  if (after == allocations.begin()) return nullptr;
  const auto& [first, found] = *--after;
  return byte <= first + found.bytes ? &found : nullptr;
}

}  // namespace mock

using namespace mock;

extern "C" int mock_lacks(const char* call) {
  return fail(cudaErrorNotSupported, std::string(call) + " is not supported");
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t) { return last_cause.c_str(); }
const char* cudaGetErrorName(cudaError_t) { return "cudaError"; }
CUresult cuGetErrorString(CUresult, const char** text) {
  return *text = last_cause.c_str(), CUDA_SUCCESS;
}

// NVRTC asks for this, when torch compiles one of its rarer kernels.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  return *table = nullptr, CUDA_ERROR_NOT_SUPPORTED;
}

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result)
    *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  start();
  *count = kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  if (cuCtxGetDevice(device)) *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  start();
  CUcontext context;
  if (cuDevicePrimaryCtxRetain(&context, device)) {
    return fail(cudaErrorInvalidDevice, "invalid device ordinal");
  }
  return cudaError_t(cuCtxSetCurrent(context));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  std::strcpy(card->name, "Mock GPU");
  card->major = arch() / 10, card->minor = arch() % 10;
  card->totalGlobalMem = kTotalBytes;
  card->multiProcessorCount = mock_multiprocessors;  // few, so that small batches are many
  card->warpSize = 32;
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024;
  card->maxThreadsDim[2] = 64;
  card->maxGridSize[0] = INT32_MAX, card->maxGridSize[1] = card->maxGridSize[2] = UINT16_MAX;
  card->maxThreadsPerMultiProcessor = 1536, card->maxBlocksPerMultiProcessor = 16;
  card->regsPerBlock = card->regsPerMultiprocessor = 1 << 16;
  card->sharedMemPerBlock = 48 << 10;
  card->sharedMemPerBlockOptin = card->sharedMemPerMultiprocessor = shared_bytes();
  card->l2CacheSize = 6 << 20;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp card;
  cudaGetDeviceProperties(&card, device);
  const std::map<cudaDeviceAttr, int> known = {
      {cudaDevAttrComputeCapabilityMajor, card.major},
      {cudaDevAttrComputeCapabilityMinor, card.minor},
      {cudaDevAttrMultiProcessorCount, card.multiProcessorCount},
      {cudaDevAttrWarpSize, card.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, card.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, card.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxGridDimX, card.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, card.maxGridSize[1]},
      {cudaDevAttrMaxRegistersPerBlock, card.regsPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlock, card.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, card.sharedMemPerBlockOptin},
  };
  *value = known.count(attribute) ? known.at(attribute) : 1;
  return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kTotalBytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return allocate(address, bytes, bind_device());
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  bind_device();
  return allocate(address, bytes, kPinned);
}

// The addresses are never used again, so that any later use of them is seen.
cudaError_t cudaFree(void* address) {
  bind_device();
  if (!address) return cudaSuccess;
  RETURN_IF_ERROR(unsafe_in_capture("cudaFree"));
  const auto guard = lock();
  const auto freed = allocations.extract(static_cast<char*>(address));
  if (!freed) return fail(cudaErrorInvalidValue, "cudaFree of no allocation");
  const int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  mmap(address, freed.mapped().bytes + 1, PROT_NONE, flags, -1, 0);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  if (const Allocation* found = allocation_at(address)) {
    attributes->type = found->device == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(found->device, 0);
    attributes->devicePointer = attributes->hostPointer = const_cast<void*>(address);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  const Allocation* target = allocation_at(to);
  // A kernel such as that of `nonzero` fetches a count, and allocates by it.
  const bool is_count = (!target || target->device == kPinned) && bytes <= sizeof(long);
  if (emulator::in_torch_kernel() && is_count && !is_capturing(stream)) std::memset(to, 0, bytes);
  return copy(to, from, bytes, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return copy(to, from, bytes, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  RETURN_IF_ERROR(unsafe_in_capture("cudaMemcpy"));
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (emulator::in_torch_kernel()) return submit(stream, {"a memset"});
  return submit(stream, {"a memset", [=] { return std::memset(to, value, bytes); }, {to}});
}

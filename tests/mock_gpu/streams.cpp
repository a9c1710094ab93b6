// CUDA's runtime: streams, events and graphs, under CUDA's rules for a capture. Work outside a
// capture runs at once, so streams never race.
#include <algorithm>
#include <chrono>
#include <memory>
#include <set>
#include <thread>

#include "mock.h"

struct CUgraph_st {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  std::vector<cudaStream_t> streams;  // the one that began the capture, and those that joined it
  std::vector<mock::Work> nodes;
  bool spoiled = false;
};

struct CUgraphExec_st {
  std::vector<mock::Work> nodes;
};

struct CUstream_st {
  int device, priority;
  cudaGraph_t capture = nullptr;
};

struct CUevent_st {
  unsigned long long capture = 0;  // the id of that in which it was recorded
  std::chrono::steady_clock::time_point time;
};

extern "C" {
long mock_graph_launches = 0, mock_syncs = 0;
}

namespace mock {
namespace {

auto& captures = *new std::set<cudaGraph_t>;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
thread_local long torch_kernels = 0, submissions = 0;

bool is_default(cudaStream_t stream) { return stream <= cudaStreamPerThread; }
cudaGraph_t capture_of(cudaStream_t stream) {
  return is_default(stream) ? nullptr : stream->capture;
}

cudaError_t spoil(cudaGraph_t capture, const std::string& call) {
  capture->spoiled = true;
  return fail(cudaErrorStreamCaptureUnsupported,
              "operation not permitted when stream is capturing: " + call);
}

cudaError_t already_spoiled() {
  return fail(cudaErrorStreamCaptureInvalidated,
              "operation failed due to a previous error during capture");
}

cudaError_t run(const Work& work) {
  for (const void* address : work.memory) {
    if (!allocation_at(address)) {
      return fail(cudaErrorIllegalAddress, "a replay of " + work.name + " uses freed memory");
    }
  }
  return !work.run || work.run() ? cudaSuccess
                                 : fail(cudaErrorLaunchFailure, work.name + " failed");
}

}  // namespace

TorchKernel::TorchKernel() : before_(submissions) { ++torch_kernels; }
TorchKernel::~TorchKernel() { --torch_kernels; }
bool TorchKernel::submitted_work() const { return submissions != before_; }

bool is_capturing(cudaStream_t stream) { return capture_of(stream); }

cudaError_t unsafe_in_capture(const char* call) {
  const auto guard = lock();
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (cudaGraph_t capture : captures) {
    const bool own = capture->thread == std::this_thread::get_id();
    const bool global =
        capture->mode == cudaStreamCaptureModeGlobal && thread_mode == capture->mode;
    if (own ? capture->mode != cudaStreamCaptureModeRelaxed : global) return spoil(capture, call);
  }
  return cudaSuccess;
}

cudaError_t submit(cudaStream_t stream, Work work) {
  ++submissions;
  const int device = bind_device();
  if (!is_default(stream) && stream->device != device) {
    return fail(cudaErrorInvalidResourceHandle, work.name + " is on a stream of another device");
  }
  auto& memory = work.memory;
  memory.erase(std::remove_if(memory.begin(), memory.end(), std::not_fn(allocation_at)),
               memory.end());
  if (const auto guard = lock(); cudaGraph_t capture = capture_of(stream)) {
    if (capture->spoiled) return already_spoiled();
    capture->nodes.push_back(std::move(work));
    return cudaSuccess;
  }
  return run(work);
}

}  // namespace mock

using namespace mock;

bool emulator::in_torch_kernel() { return torch_kernels; }

CUresult emulator::launch(CUstream stream, Work work) {
  for (const void* address : work.memory) {
    const Allocation* found = allocation_at(address);
    if (found && found->device != bind_device()) return CUDA_ERROR_ILLEGAL_ADDRESS;
  }
  const cudaError_t error = submit(stream, std::move(work));
  cudaGetLastError();  // the driver leaves the runtime none
  return CUresult(error);
}

// For Triton's interpreter.
extern "C" int mock_launch(CUstream stream, const char* name, bool (*run)(), const void** memory,
                           int count) {
  return emulator::launch(stream, {name, run, {memory, memory + count}});
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  *stream = new CUstream_st{bind_device(), priority};
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = is_default(stream) ? 0 : stream->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  bind_device();
  const auto guard = lock();
  return is_capturing(stream) ? spoil(stream->capture, "waiting for the stream") : cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ++mock_syncs;
  return cudaStreamQuery(stream);
}

cudaError_t cudaDeviceSynchronize() {
  ++mock_syncs;
  bind_device();
  const auto guard = lock();
  return !captures.empty() ? spoil(*captures.begin(), "waiting for the device") : cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  bind_device();
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  const auto guard = lock();
  const cudaGraph_t capture = capture_of(stream);
  *event = {capture ? capture->id : 0, std::chrono::steady_clock::now()};
  return capture && capture->spoiled ? already_spoiled() : cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaEventQuery(cudaEvent_t) { return unsafe_in_capture("cudaEventQuery"); }

cudaError_t cudaEventSynchronize(cudaEvent_t) {
  ++mock_syncs;
  return unsafe_in_capture("cudaEventSynchronize");
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return cudaSuccess;
}

// Waiting for a captured event joins its capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const auto guard = lock();
  const auto found = std::find_if(captures.begin(), captures.end(),
                                  [&](cudaGraph_t each) { return each->id == event->capture; });
  const cudaGraph_t theirs = found == captures.end() ? nullptr : *found, own = capture_of(stream);
  if (theirs == own) return cudaSuccess;
  if (own) return spoil(own, "waiting for work outside the capture");
  if (is_default(stream)) return spoil(theirs, "the default stream waits for captured work");
  stream->capture = theirs;
  theirs->streams.push_back(stream);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned long long last_id = 0;
  const auto guard = lock();
  if (is_default(stream) || stream->capture) {
    return fail(cudaErrorStreamCaptureUnsupported, "this stream cannot begin a capture");
  }
  stream->capture = new CUgraph_st{++last_id, mode, std::this_thread::get_id(), {stream}};
  captures.insert(stream->capture);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto guard = lock();
  std::unique_ptr<CUgraph_st> capture(capture_of(stream));
  *graph = nullptr;
  if (!capture) return fail(cudaErrorIllegalState, "the stream is not capturing");
  for (cudaStream_t each : capture->streams) each->capture = nullptr;
  captures.erase(capture.get());
  if (capture->spoiled) return already_spoiled();
  *graph = capture.release();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const auto guard = lock();
  const cudaGraph_t capture = capture_of(stream);
  *status = !capture           ? cudaStreamCaptureStatusNone
            : capture->spoiled ? cudaStreamCaptureStatusInvalidated
                               : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependencies) {
  const auto guard = lock();
  const cudaGraph_t capture = capture_of(stream);
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = capture;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = new CUgraphExec_st{graph->nodes};
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return unsafe_in_capture("destroying a graph");
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  ++mock_graph_launches;
  if (is_capturing(stream)) return spoil(stream->capture, "launching a graph");
  for (const Work& node : executable->nodes) RETURN_IF_ERROR(run(node));
  return cudaSuccess;
}

// Gives torch's CUDA ops their values.
//
// Each op first runs its real CUDA code, which checks the arguments, allocates the results, draws
// from the generator and launches kernels that do nothing. The same op on CPU views of that memory
// then goes on the stream. So it runs at once, or in each replay of a graph.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <deque>
#include <map>
#include <set>

#include "mock.h"

namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using torch::jit::Stack;

// `value` with `change` applied to each of its tensors.
template <class Change>
IValue map_tensors(const IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) {
    if (value.isTensor()) found.push_back(value.toTensor());
    if (!value.isList()) continue;
    for (const Tensor& tensor : tensors_in(value.toListRef())) found.push_back(tensor);
  }
  return found;
}

// It does not keep the memory alive, as no kernel's argument does.
Tensor cpu_view(const Tensor& tensor) {
  const c10::InferenceMode plain;
  const auto& storage = tensor.storage();
  c10::Storage same({}, storage.nbytes(), c10::DataPtr(storage.mutable_data(), at::kCPU));
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(same), c10::DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// Leaves out autograd, autocast, the profiler and Python's modes.
struct OnlyKernels {
  c10::InferenceMode inference;
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset | c10::autocast_dispatch_keyset};
  at::DisableRecordFunctionGuard unprofiled;
};

// The random numbers of one op. From one seed, a CUDA generator gives what the CPU's would: the
// CPU generator's state is kept for the latest offsets that ops have reached.
class Draw {
 public:
  explicit Draw(at::Generator generator) : generator_(generator), begin_(now()) {}
  void end() { end_ = now(), generator_ = {}; }

  void during(const std::function<void()>& work) const {
    static auto& states = *new std::map<Place, Tensor>;
    static auto& order = *new std::deque<Place>;
    static auto& mutex = *new std::mutex;
    constexpr size_t kMostStates = 8192;
    const std::lock_guard guard(mutex);
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    const Tensor own = cpu.get_state();
    const auto [seed, offset] = place(begin_);
    const auto known = offset ? states.find({seed, offset}) : states.end();
    known == states.end() ? cpu.set_current_seed(seed + offset) : cpu.set_state(known->second);
    work();
    if (states.insert_or_assign(place(end_), cpu.get_state()).second) order.push_back(place(end_));
    if (order.size() > kMostStates) states.erase(order.front()), order.pop_front();
    cpu.set_state(own);
  }

 private:
  using Place = std::pair<uint64_t, uint64_t>;  // a seed and an offset

  at::PhiloxCudaState now() {
    const std::lock_guard guard(generator_.mutex());
    return generator_.get<at::CUDAGeneratorImpl>()->philox_cuda_state(0);
  }

  static Place place(const at::PhiloxCudaState& state) {
    if (!state.captured_) return {state.seed_.val, state.offset_.val};
    return {*state.seed_.ptr, *state.offset_.ptr + state.offset_intragraph_};
  }

  at::Generator generator_;
  at::PhiloxCudaState begin_, end_;
};

bool in_a_graphs_pool(const void* address) {
  thread_local std::map<size_t, std::pair<size_t, bool>> ends;  // of segments, to their starts
  auto found = ends.upper_bound(size_t(address));
  auto is_known = [&] { return found != ends.end() && found->second.first <= size_t(address); };
  if (!is_known()) {
    for (const auto& segment : c10::cuda::CUDACachingAllocator::snapshot().segments) {
      const auto [graph, user] = segment.owner_private_pool_id;
      ends[segment.address + segment.total_size] = {segment.address, graph || user};
    }
    found = ends.upper_bound(size_t(address));
  }
  return is_known() && found->second.second;
}

// One op on the CPU.
class CpuOp {
 public:
  CpuOp(const c10::OperatorHandle& op, const Stack& arguments, bool captured) : op_(op) {
    const OnlyKernels plain;
    for (const IValue& argument : arguments) {
      auto on_cpu = [&](const Tensor& tensor) { return IValue(take(tensor, captured)); };
      const bool of_cuda = argument.isGenerator();
      arguments_.push_back(of_cuda ? IValue() : map_tensors(argument, on_cpu));
    }
  }

  Stack run(const std::optional<Draw>& draw) const {
    for (const auto& storage : predating_) {
      TORCH_CHECK(!storage.expired(), "a replay of ", op_.schema().name(), " uses a freed tensor");
    }
    const OnlyKernels plain;
    Stack stack = arguments_;
    // Only CUDA's softmax widens its input itself.
    const auto widens = op_.schema().argumentIndexWithName("half_to_float");
    if (widens && stack[*widens].toBool()) {
      stack[0] = stack[0].toTensor().to(at::kFloat), stack[*widens] = false;
    }
    auto call = [&] { op_.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack); };
    draw ? draw->during(call) : call();
    return stack;
  }

  std::vector<const void*> memory;

 private:
  Tensor take(const Tensor& tensor, bool captured) {
    const void* address = tensor.storage().data();
    if (!mock::allocation_at(address) &&
        tensor.is_cpu()) {  // a number, which a graph holds by value
      if (!captured || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
      return tensor.clone();
    }
    memory.push_back(address);
    if (captured && !in_a_graphs_pool(address)) {
      predating_.push_back(tensor.storage().getWeakStorageImpl());
    }
    return cpu_view(tensor);
  }

  c10::OperatorHandle op_;
  Stack arguments_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> predating_;  // outside the graph's pool
};

void fill(const std::vector<Tensor>& views, const Stack& values) {
  const OnlyKernels plain;
  const std::vector<Tensor> sources = tensors_in(values);
  for (size_t i = 0; i < views.size(); ++i) {
    // Results that only the same device's backward reads may differ in shape.
    if (!views[i].defined() || !sources[i].defined() || views[i].sizes() != sources[i].sizes())
      continue;
    if (views[i].data_ptr() != sources[i].data_ptr()) views[i].copy_(sources[i]);
  }
}

std::vector<Tensor> cpu_views(c10::ArrayRef<IValue> results) {
  std::vector<Tensor> views = tensors_in(results);
  for (Tensor& view : views) view = view.defined() ? cpu_view(view) : view;
  return views;
}

// Results whose shapes or numbers come from the data: the real code has read zeros for those.
void adopt(const Stack& values, IValue* results) {
  const OnlyKernels plain;
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i].isTensor() && !values[i].isList()) results[i] = values[i];
    if (!values[i].isTensor() || !values[i].toTensor().defined()) continue;
    const Tensor &result = results[i].toTensor(), &value = values[i].toTensor();
    if (result.defined() && !result.numel() && value.numel()) result.resize_(value.sizes());
  }
}

at::Generator generator_of(const Stack& arguments, c10::DeviceIndex device) {
  for (const IValue& argument : arguments) {
    // The real code refuses a generator of the CPU's.
    if (argument.isGenerator() && argument.toGenerator().device().is_cuda())
      return argument.toGenerator();
  }
  return at::cuda::detail::getDefaultCUDAGenerator(device);
}

void with_values(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  if (keys.highestPriorityTypeId() != DispatchKey::CUDA) return op.redispatchBoxed(keys, stack);

  const Stack arguments(stack->end() - op.schema().arguments().size(), stack->end());
  c10::DeviceIndex device = 0;
  for (const Tensor& tensor : tensors_in(arguments)) {
    if (tensor.defined() && !tensor.has_storage()) return op.redispatchBoxed(keys, stack);
    if (tensor.defined() && tensor.is_cuda()) device = tensor.get_device();
  }
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device);
  const bool captured = mock::is_capturing(stream);
  // An op within another needs values only where the outer one reads them on the host.
  const bool nested = emulator::in_torch_kernel();
  if (nested && (captured || op.schema().is_mutable())) return op.redispatchBoxed(keys, stack);

  std::optional<Draw> draw;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) draw.emplace(generator_of(arguments, device));
  {
    const mock::TorchKernel kernel;
    op.redispatchBoxed(keys, stack);
    if (!kernel.submitted_work()) return;  // a view, or an empty tensor
  }
  if (draw) draw->end();

  const c10::cuda::CUDAGuard on_device(device);
  const size_t count = op.schema().returns().size();
  IValue* results = stack->data() + stack->size() - count;
  const CpuOp on_cpu(op, arguments, captured);
  if (captured) {
    auto run = [=, views = cpu_views(c10::ArrayRef(results, count))] {
      return fill(views, on_cpu.run(draw)), true;
    };
    C10_CUDA_CHECK(mock::submit(stream, {op.schema().name(), run, on_cpu.memory}));
    return;
  }
  try {
    const Stack values = on_cpu.run(draw);
    adopt(values, results);
    fill(cpu_views(c10::ArrayRef(results, count)), values);
  } catch (const c10::Error&) {
    if (!nested) throw;  // or its inputs may be what a kernel has left unwritten
  }
}

}  // namespace

// BackendSelect is the dispatcher's last stop before a device's kernel, after Python's modes.
TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  // These have one implementation for all devices, which launches CUDA's kernel itself.
  const std::set<std::string> for_any_device = {"aten::copy_", "aten::ldexp", "aten::ldexp_"};
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten" || name.name == "aten::resize_") continue;
    const bool launches =
        op->hasKernelForDispatchKey(DispatchKey::CUDA) || for_any_device.count(name.name);
    if (launches && !op->hasKernelForDispatchKey(DispatchKey::BackendSelect)) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<&with_values>());
    }
  }
}

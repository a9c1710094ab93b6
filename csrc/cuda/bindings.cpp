// The CUDA launcher, as Python calls it. The driver's handles pass as integers, and are never
// freed, since a captured graph may launch a kernel at any later time.
#include "bindings.h"

#include <memory>

#include "cuda/launcher.h"

namespace fastrnn {
namespace {

constexpr char kPass[] = "fastrnn.Pass";

template <class Work>
PyObject* handle_from(Work work) {
  void* handle = nullptr;
  PyObject* none = run_unlocked([&] { handle = work(); });
  Py_XDECREF(none);
  return none ? PyLong_FromVoidPtr(handle) : nullptr;
}

PyObject* open(PyObject*, PyObject* tuple) {
  const char *driver = nullptr, *blas = nullptr;
  if (!Arguments(tuple).read(driver, blas)) return nullptr;
  return run_unlocked([&] { cuda::open_libraries(driver, blas); });
}

PyObject* context(PyObject*, PyObject* tuple) {
  int device = 0;
  if (!Arguments(tuple).read(device)) return nullptr;
  return handle_from([&] { return cuda::primary_context(device); });
}

PyObject* load(PyObject*, PyObject* tuple) {
  cuda::Context context = nullptr;
  const char* cubin = nullptr;
  if (!Arguments(tuple).read(context, cubin)) return nullptr;
  return handle_from([&] { return cuda::load_module(context, cubin); });
}

PyObject* function(PyObject*, PyObject* tuple) {
  cuda::Context context = nullptr;
  cuda::Module module = nullptr;
  const char* name = nullptr;
  int shared_bytes = 0;
  if (!Arguments(tuple).read(context, module, name, shared_bytes)) return nullptr;
  return handle_from([&] { return cuda::find_function(context, module, name, shared_bytes); });
}

PyObject* occupancy(PyObject*, PyObject* tuple) {
  cuda::Context context = nullptr;
  cuda::Function function = nullptr;
  int threads = 0, shared_bytes = 0, blocks = 0;
  if (!Arguments(tuple).read(context, function, threads, shared_bytes)) return nullptr;
  PyObject* none =
      run_unlocked([&] { blocks = cuda::occupancy(context, function, threads, shared_bytes); });
  Py_XDECREF(none);
  return none ? PyLong_FromLong(blocks) : nullptr;
}

// A tuple has the members of a `KernelLaunch`, or the many more of a `GemmLaunch`.
bool read_launch(PyObject* tuple, cuda::Pass& pass) {
  Arguments members(tuple);
  if (PyTuple_Size(tuple) == 7) {
    auto& k = std::get<0>(pass.launches.emplace_back(cuda::KernelLaunch{}));
    return members.read(k.function, k.blocks, k.threads, k.shared_bytes, k.first, k.last,
                        k.cooperative);
  }
  auto& g = std::get<1>(pass.launches.emplace_back(cuda::GemmLaunch{}));
  auto matrix = [&](cuda::MatrixField& m) {
    return members.read(m.field, m.offset, m.layout.dtype, m.layout.stride, m.layout.transposed);
  };
  return members.read(g.compute) && matrix(g.c) && matrix(g.a) && matrix(g.b) &&
         members.read(g.rows, g.columns, g.depth);
}

cuda::Pass* pass_in(PyObject* capsule) {
  return static_cast<cuda::Pass*>(PyCapsule_GetPointer(capsule, kPass));
}

PyObject* make_pass(PyObject*, PyObject* tuple) try {
  auto pass = std::make_unique<cuda::Pass>();
  if (!Arguments(tuple).read(pass->context)) return nullptr;
  for (Py_ssize_t i = 1; i < PyTuple_Size(tuple); ++i) {
    if (!read_launch(PyTuple_GetItem(tuple, i), *pass)) return nullptr;
  }
  return PyCapsule_New(pass.release(), kPass, [](PyObject* capsule) { delete pass_in(capsule); });
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

PyObject* enqueue(PyObject*, PyObject* tuple) {
  PyObject* capsule = nullptr;
  cuda::Stream stream = nullptr;
  cuda::Blas blas = nullptr;
  const char* arguments = nullptr;
  if (!Arguments(tuple).read(capsule, stream, blas, arguments)) return nullptr;
  const cuda::Pass* pass = pass_in(capsule);
  return pass ? run_unlocked([&] { pass->enqueue(stream, blas, arguments); }) : nullptr;
}

}  // namespace

PyMethodDef cuda_methods[] = {
    {"cuda_open", open, METH_VARARGS, "Opens the driver and cuBLAS: see csrc/cuda/driver.h."},
    {"cuda_context", context, METH_VARARGS, "A device's primary context."},
    {"cuda_load", load, METH_VARARGS, "Makes a module of a CUBIN."},
    {"cuda_function", function, METH_VARARGS, "Finds a kernel in a module."},
    {"cuda_occupancy", occupancy, METH_VARARGS, "The blocks that a multiprocessor runs at once."},
    {"cuda_pass", make_pass, METH_VARARGS, "Keeps a pass's launches: see csrc/cuda/launcher.h."},
    {"cuda_enqueue", enqueue, METH_VARARGS, "Enqueues a pass: see csrc/cuda/launcher.h."},
    {},
};

}  // namespace fastrnn

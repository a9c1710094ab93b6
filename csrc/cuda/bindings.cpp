// The CUDA launcher, as Python calls it.
#include "bindings.h"

#include "cuda/launcher.h"

namespace fastrnn {
namespace {

constexpr char kProgram[] = "fastrnn.Program";

PyObject* open(PyObject*, PyObject* tuple) {
  const char *driver = nullptr, *blas = nullptr;
  if (!Arguments(tuple).read(driver, blas)) return nullptr;
  return run_unlocked([&] { cuda::open_libraries(driver, blas); });
}

PyObject* load(PyObject*, PyObject* tuple) {
  int device = 0;
  const char* cubin = nullptr;
  cuda::Configuration c{};
  if (!Arguments(tuple).read(device, cubin, c.route, c.precision, c.gates, c.hidden))
    return nullptr;
  // Never freed, since a captured graph may launch its kernels at any later time.
  cuda::Program* program = nullptr;
  PyObject* none = run_unlocked([&] { program = new cuda::Program(device, cubin, c); });
  Py_XDECREF(none);
  return program ? PyCapsule_New(program, kProgram, nullptr) : nullptr;
}

// Reads the arguments that both passes share, then `rest`, and enqueues the pass.
template <class Problem, class... Rest>
PyObject* run(void (cuda::Program::*pass)(cuda::Queue, const Problem&) const, PyObject* tuple,
              Problem& p, Rest&... rest) {
  PyObject* capsule = nullptr;
  cuda::Queue queue{};
  if (!Arguments(tuple).read(capsule, queue.stream, queue.blas, p.steps, p.rows, p.inputs, p.hidden,
                             p.step_stride, p.row_stride, p.x, p.closed, p.w_ih, p.w_hh, p.slots,
                             p.saved_h, p.saved_c, p.carries, p.products, rest...)) {
    return nullptr;
  }
  const auto* program = static_cast<const cuda::Program*>(PyCapsule_GetPointer(capsule, kProgram));
  return program ? run_unlocked([&] { (program->*pass)(queue, p); }) : nullptr;
}

PyObject* forward(PyObject*, PyObject* tuple) {
  cuda::Forward<void> p{};
  return run(&cuda::Program::forward, tuple, p, p.from_x, p.rounded, p.b_ih, p.b_hh, p.h0, p.c0,
             p.out, p.h_n, p.c_n);
}

PyObject* backward(PyObject*, PyObject* tuple) {
  cuda::Backward<void> p{};
  return run(&cuda::Program::backward, tuple, p, p.w_hh_transposed, p.grad_out, p.grad_h_n,
             p.grad_c_n, p.grad_from_x, p.grad_from_h, p.grad_x, p.grad_h0, p.grad_c0,
             p.grad_weights, p.bias_shares);
}

}  // namespace

PyMethodDef cuda_methods[] = {
    {"cuda_open", open, METH_VARARGS, "Opens the driver and cuBLAS: see csrc/cuda/driver.h."},
    {"cuda_load", load, METH_VARARGS, "Makes a program of a CUBIN: see csrc/cuda/launcher.h."},
    {"cuda_forward", forward, METH_VARARGS, "See csrc/cuda/kernels/problem.h."},
    {"cuda_backward", backward, METH_VARARGS, "See csrc/cuda/kernels/problem.h."},
    {},
};

}  // namespace fastrnn

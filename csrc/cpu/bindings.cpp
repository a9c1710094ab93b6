// The CPU kernels, as Python calls them.
#include "bindings.h"

#include "cpu/dispatch.h"
#include "cpu/runtime.h"

namespace fastrnn {
namespace {

// Reads an instruction set, a number of threads and then the problem's `fields`, and runs the pass.
template <class Problem, class... Fields>
PyObject* call_kernel(bool (*cpu::Kernels::*pass)(const Problem&, int), PyObject* tuple, Problem& p,
                      Fields&... fields) {
  std::size_t set = 0;
  int threads = 1;
  if (!Arguments(tuple).read(set, threads, fields...)) return nullptr;
  if (set >= cpu::instruction_sets().size()) {
    return PyErr_Format(PyExc_ValueError, "this processor has no instruction set %zu", set);
  }
  const auto kernel = cpu::instruction_sets()[set].kernels->*pass;
  return run_unlocked([&] {
    if (!kernel(p, threads)) kernel(p, 1);
  });
}

// These two read the fields that both passes share, and then `rest`.
template <class Pass, class Problem, class... Rest>
PyObject* call_layer(Pass pass, PyObject* tuple, Problem& p, Rest&... rest) {
  return call_kernel(pass, tuple, p, p.cell, p.format, p.steps, p.rows, p.inputs, p.hidden,
                     p.batch_first, p.x, p.w_ih, p.w_hh, p.saved, p.closed, rest...);
}

template <class Pass, class Problem, class... Rest>
PyObject* call_scan(Pass pass, PyObject* tuple, Problem& p, Rest&... rest) {
  return call_kernel(pass, tuple, p, p.kind, p.format, p.steps, p.rows, p.width, p.batch_first, p.a,
                     p.b, p.h0, p.states, p.closed, rest...);
}

PyObject* forward(PyObject*, PyObject* tuple) {
  cpu::Forward p{};
  return call_layer(&cpu::Kernels::forward, tuple, p, p.done, p.reset, p.b_ih, p.b_hh, p.h0, p.c0,
                    p.out, p.h_n, p.c_n);
}

PyObject* backward(PyObject*, PyObject* tuple) {
  cpu::Backward p{};
  return call_layer(&cpu::Kernels::backward, tuple, p, p.grad_out, p.grad_h_n, p.grad_c_n, p.grad_x,
                    p.grad_h0, p.grad_c0, p.grad_weights);
}

PyObject* scan_forward(PyObject*, PyObject* tuple) {
  cpu::ScanForward p{};
  return call_scan(&cpu::Kernels::scan_forward, tuple, p, p.done, p.reset, p.out, p.h_n);
}

PyObject* scan_backward(PyObject*, PyObject* tuple) {
  cpu::ScanBackward p{};
  return call_scan(&cpu::Kernels::scan_backward, tuple, p, p.grad_out, p.grad_h_n, p.grad_a,
                   p.grad_b, p.grad_h0);
}

PyObject* use_openmp(PyObject*, PyObject* tuple) {
  cpu::OpenMp omp{};
  if (!Arguments(tuple).read(omp.parallel, omp.barrier, omp.thread_num, omp.num_threads,
                             omp.next_team_size)) {
    return nullptr;
  }
  cpu::use_openmp(omp);
  return Py_NewRef(Py_None);
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  const auto& sets = cpu::instruction_sets();
  PyObject* names = PyTuple_New(sets.size());
  for (std::size_t i = 0; names && i < sets.size(); ++i) {
    PyObject* name = PyUnicode_FromString(sets[i].name);
    if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
  }
  return names;
}

}  // namespace

PyMethodDef cpu_methods[] = {
    {"cpu_forward", forward, METH_VARARGS, "See csrc/cpu/problem.h."},
    {"cpu_backward", backward, METH_VARARGS, "See csrc/cpu/problem.h."},
    {"cpu_scan_forward", scan_forward, METH_VARARGS, "See csrc/cpu/scan_problem.h."},
    {"cpu_scan_backward", scan_backward, METH_VARARGS, "See csrc/cpu/scan_problem.h."},
    {"use_openmp", use_openmp, METH_VARARGS, "Lends the kernels a pool: see csrc/cpu/runtime.h."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "Those that run here, fastest first."},
    {},
};

}  // namespace fastrnn

// `fastrnn._native`: the CPU kernels and the CUDA launcher.
#include "bindings.h"

PyMODINIT_FUNC PyInit__native() {
  static PyModuleDef definition{};
  definition.m_base = PyModuleDef_HEAD_INIT;
  definition.m_name = "fastrnn._native";
  definition.m_doc = FASTRNN_SOURCES;  // their digest, which fastrnn/_extension.py looks for
  definition.m_methods = fastrnn::cpu_methods;
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddFunctions(module, fastrnn::cuda_methods) < 0) Py_CLEAR(module);
  return module;
}

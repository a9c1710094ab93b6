// `fastrnn._native`: the CPU kernels and the CUDA launcher.
#include "bindings.h"

PyMODINIT_FUNC PyInit__native() {
  static PyModuleDef definition = [] {  // once: Python counts its references to it
    PyModuleDef fields{};
    fields.m_base = PyModuleDef_HEAD_INIT;
    fields.m_name = "fastrnn._native";
    fields.m_doc = FASTRNN_SOURCES;  // their digest, which fastrnn/_extension.py looks for
    fields.m_methods = fastrnn::cpu_methods;
    return fields;
  }();
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddFunctions(module, fastrnn::cuda_methods) < 0) Py_CLEAR(module);
  return module;
}

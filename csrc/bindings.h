// What the bindings share. They use Python's limited API and know nothing of torch. They take
// arrays as addresses, and trust them: `fastrnn/_ops/launch.py` has checked every one.
#pragma once

#include <Python.h>

#include <exception>
#include <new>
#include <string>
#include <type_traits>

namespace fastrnn {

// Reads a call's positional arguments in order. After a failure, an exception is pending.
class Arguments {
 public:
  explicit Arguments(PyObject* tuple) : tuple_(tuple) {}

  template <class... Values>
  bool read(Values&... values) {
    return ((convert(values), !PyErr_Occurred()) && ...);
  }

 private:
  template <class Value>
  void convert(Value& value) {
    if (PyObject* item = PyTuple_GetItem(tuple_, next_++)) {
      if constexpr (std::is_same_v<Value, PyObject*>) {
        value = item;
      } else if constexpr (std::is_same_v<Value, const char*>) {
        value = PyBytes_AsString(item);
      } else if constexpr (std::is_pointer_v<Value>) {
        value = reinterpret_cast<Value>(PyLong_AsVoidPtr(item));
      } else {
        value = static_cast<Value>(PyLong_AsLongLong(item));
      }
    }
  }

  PyObject* tuple_;
  Py_ssize_t next_ = 0;
};

// Runs `work` without the GIL, and raises what it throws. Returns None or null.
template <class Work>
PyObject* run_unlocked(Work work) {
  PyObject* kind = nullptr;
  std::string message;
  PyThreadState* python = PyEval_SaveThread();
  try {
    work();
  } catch (const std::bad_alloc&) {
    kind = PyExc_MemoryError;
  } catch (const std::exception& error) {
    kind = PyExc_RuntimeError, message = error.what();
  }
  PyEval_RestoreThread(python);
  return kind ? PyErr_Format(kind, "%s", message.c_str()) : Py_NewRef(Py_None);
}

extern PyMethodDef cpu_methods[], cuda_methods[];

}  // namespace fastrnn

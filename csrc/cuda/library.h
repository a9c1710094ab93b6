// Opens a shared library at run time, on POSIX or Windows. The library is never closed.
#pragma once

#include <stdexcept>
#include <string>

#ifdef _WIN32
#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace fastrnn::cuda {

// A library or function that is missing is a std::runtime_error that names it.
class Library {
 public:
#ifdef _WIN32
  // Searches the loaded libraries, torch's folder and the system's, but not the working directory.
  explicit Library(const char* name)
      : handle_(checked(LoadLibraryExA(name, nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS), name)) {}

  void* find(const char* name) const {
    const FARPROC function = GetProcAddress(static_cast<HMODULE>(handle_), name);
    return checked(reinterpret_cast<void*>(function), name);
  }

 private:
  static void* checked(void* found, const char* name) {
    if (found) return found;
    const DWORD error = GetLastError();
    throw std::runtime_error(name + (": Windows error " + std::to_string(error)));
  }
#else
  explicit Library(const char* name) : handle_(checked(dlopen(name, RTLD_NOW | RTLD_LOCAL))) {}

  void* find(const char* name) const { return checked(dlsym(handle_, name)); }

 private:
  static void* checked(void* found) { return found ? found : throw std::runtime_error(dlerror()); }
#endif

  void* handle_;
};

}  // namespace fastrnn::cuda

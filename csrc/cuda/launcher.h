// Enqueues a whole pass on a stream. It allocates nothing and waits for nothing.
#pragma once

#include "cuda/driver.h"

namespace fastrnn::cuda {

// Each is a file of kernels. These two are as in fastrnn/_backends/cuda/programs.py.
enum class Route { kPersistent, kFused, kLibrary };
enum class PrecisionKind { kFloat32, kTf32, kFloat16, kBfloat16 };

// What a file of kernels was compiled for. Only the persistent route depends on `hidden`.
struct Configuration {
  Route route;
  PrecisionKind precision;
  int gates, hidden;
};

// `blas` is set to `stream`. It may be null in a forward pass, except on the library route.
struct Queue {
  Stream stream;
  Blas blas;
};

// A file of kernels, loaded on one device.
class Program {
 public:
  Program(int device, const void* cubin, const Configuration& configuration);

  void forward(Queue queue, const Forward<void>& p) const;
  void backward(Queue queue, const Backward<void>& p) const;

 private:
  void forward_by_library(Queue queue, const Forward<void>& p) const;
  void backward_step_by_step(Queue queue, const Backward<void>& p) const;
  void backward_products(Queue queue, const Backward<void>& p) const;

  Matrix stored(const void* data, Index stride) const { return {data, dtype_, stride}; }
  // The rows of one step, in an array of [positions, width].
  Matrix step_of(const Layer<void>& p, const void* sequence, Index width, int step) const;

  Context context_;
  Route route_;
  Index gates_;
  Dtype dtype_;
  Compute compute_;
  int element_bytes_;
  Kernel project_, round_, forward_, backward_;
};

}  // namespace fastrnn::cuda

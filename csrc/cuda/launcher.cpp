#include "cuda/launcher.h"

namespace fastrnn::cuda {
namespace {

Matrix floats(const float* data, Index stride) { return {data, Dtype::kFloat32, stride}; }

}  // namespace

Program::Program(int device, const void* cubin, const Configuration& configuration)
    : context_(primary_context(device)), route_(configuration.route), gates_(configuration.gates) {
  const auto [route, precision, gates, hidden] = configuration;
  dtype_ = precision == PrecisionKind::kFloat16    ? Dtype::kFloat16
           : precision == PrecisionKind::kBfloat16 ? Dtype::kBfloat16
                                                   : Dtype::kFloat32;
  compute_ = precision == PrecisionKind::kTf32      ? Compute::kTf32
             : precision == PrecisionKind::kFloat32 ? Compute::kTrueFloat32
                                                    : Compute::kDefault;
  element_bytes_ = dtype_ == Dtype::kFloat32 ? 4 : 2;

  within(context_, [&, gates = gates, hidden = hidden] {
    const Module module = load_module(cubin);
    auto tiled = [&](const char* name, int gates_in_tile) {
      return Kernel(module, name, tile::kThreads, tile::shared_bytes(gates_in_tile));
    };
    auto resident = [&](const char* name, int boards) {
      return Kernel(module, name, persistent::threads(hidden),
                    persistent::shared_bytes(hidden, boards, element_bytes_));
    };
    switch (route_) {
      case Route::kPersistent:
        project_ = tiled("persistent_project", gates);
        forward_ = resident("persistent_forward", 1);
        backward_ = resident("persistent_backward", gates);
        break;
      case Route::kFused:
        forward_ = tiled("fused_forward", gates);
        backward_ = tiled("fused_backward", 1);
        break;
      case Route::kLibrary:
        round_ = Kernel(module, "library_round", library::kThreads, 0);
        forward_ = Kernel(module, "library_forward", library::kThreads, 0);
        backward_ = Kernel(module, "library_backward", library::kThreads, 0);
    }
  });
}

void Program::forward(Queue queue, const Forward<void>& p) const {
  within(context_, [&] {
    switch (route_) {
      case Route::kPersistent:
        project_.launch(queue.stream, tile::blocks(p.steps * p.rows, p.hidden), &p, 0);
        forward_.launch(queue.stream, persistent::blocks(p.rows), &p, 0);
        break;
      case Route::kFused:
        for (int step = 0; step < p.steps; ++step) {
          forward_.launch(queue.stream, tile::blocks(p.rows, p.hidden), &p, step);
        }
        break;
      case Route::kLibrary:
        forward_by_library(queue, p);
    }
  });
}

void Program::backward(Queue queue, const Backward<void>& p) const {
  within(context_, [&] {
    if (route_ == Route::kPersistent) {
      backward_.launch(queue.stream, persistent::blocks(p.rows), &p, 0);
    } else {
      backward_step_by_step(queue, p);
    }
    backward_products(queue, p);
  });
}

void Program::forward_by_library(Queue queue, const Forward<void>& p) const {
  float* room = p.rounded;
  auto operand = [&](const void* data, Index rows, Index columns) {
    if (!room) return stored(data, columns);
    const Rounding job{data, room, rows * columns};
    round_.launch(queue.stream, (job.count - 1) / library::kThreads + 1, &job, 0);
    room += (job.count + 3) / 4 * 4;  // cuBLAS is fastest on 16-byte boundaries
    return stored(job.to, columns);
  };
  const Index width = gates_ * p.hidden, positions = p.steps * p.rows;
  Matrix h = operand(p.h0, p.rows, p.hidden);
  const Matrix x = operand(p.x, positions, p.inputs);
  const Matrix w_ih = operand(p.w_ih, width, p.inputs), w_hh = operand(p.w_hh, width, p.hidden);

  gemm(queue.blas, compute_, floats(p.from_x, width), x, w_ih.t(), positions, width, p.inputs);
  for (int step = 0; step < p.steps; ++step) {
    gemm(queue.blas, compute_, floats(p.products, width), h, w_hh.t(), p.rows, width, p.hidden);
    forward_.launch(queue.stream, library::blocks(p.rows, p.hidden), &p, step);
    if (!p.rounded) h = step_of(p, p.out, p.hidden, step);
  }
}

void Program::backward_step_by_step(Queue queue, const Backward<void>& p) const {
  const Index width = gates_ * p.hidden;
  const bool fused = route_ == Route::kFused;
  const Index blocks = (fused ? tile::blocks : library::blocks)(p.rows, p.hidden);
  for (int boundary = p.steps; boundary >= (p.grad_h0 ? 0 : 1); --boundary) {
    if (!fused && boundary < p.steps) {
      gemm(queue.blas, compute_, floats(p.products, p.hidden),
           step_of(p, p.grad_from_h, width, boundary), stored(p.w_hh, p.hidden), p.rows, p.hidden,
           width);
    }
    backward_.launch(queue.stream, blocks, &p, boundary);
  }
}

void Program::backward_products(Queue queue, const Backward<void>& p) const {
  const Index width = gates_ * p.hidden, positions = p.steps * p.rows;
  const Matrix from_x = stored(p.grad_from_x, width), from_h = stored(p.grad_from_h, width);
  if (p.grad_x) {
    gemm(queue.blas, compute_, stored(p.grad_x, p.inputs), from_x, stored(p.w_ih, p.inputs),
         positions, p.inputs, width);
  }
  if (p.grad_weights) {
    gemm(queue.blas, compute_, floats(p.grad_weights, p.inputs), from_x.t(), stored(p.x, p.inputs),
         width, p.inputs, positions);
    gemm(queue.blas, compute_, floats(p.grad_weights + width * p.inputs, p.hidden), from_h.t(),
         stored(p.saved_h, p.hidden), width, p.hidden, positions);
  }
}

Matrix Program::step_of(const Layer<void>& p, const void* sequence, Index width, int step) const {
  const Index offset = width * step * p.step_stride * element_bytes_;
  return stored(static_cast<const char*>(sequence) + offset, width * p.row_stride);
}

}  // namespace fastrnn::cuda

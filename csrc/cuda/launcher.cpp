#include "cuda/launcher.h"

#include <cstring>

namespace fastrnn::cuda {

void Pass::enqueue(Stream stream, Blas blas, const char* arguments) const {
  auto matrix = [&](const MatrixField& m) {
    const char* array;
    std::memcpy(&array, arguments + m.field, sizeof array);
    return Matrix{array + m.offset, m.layout};
  };
  within(context, [&] {
    for (const auto& each : launches) {
      if (const auto* k = std::get_if<KernelLaunch>(&each)) {
        launch(*k, stream, arguments);
      } else {
        const auto& g = std::get<GemmLaunch>(each);
        gemm(blas, g.compute, matrix(g.c), matrix(g.a), matrix(g.b), g.rows, g.columns, g.depth);
      }
    }
  });
}

}  // namespace fastrnn::cuda

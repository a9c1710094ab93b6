// One launch for each step, for few rows, where the time goes into reading the weights.
//
// A block takes only 8 units, of 16 rows, so that every multiprocessor reads a part. Its warps
// share out the depth, load straight into registers, and add their sums in a fixed order.
#include "cuda/kernels/step.cuh"

namespace fastrnn::cuda::skinny {

constexpr int kBlockUnits = kMmaNarrow, kBlockRows = kMmaWide, kCells = kBlockUnits * kBlockRows;
constexpr int kWarps = 8, kThreads = kWarps * kWarp;

// Where this block and thread lie: a `Layout` of step.cuh. The first half of the warps have a cell
// to a thread, and the others lie outside the problem. Blocks that share weights run side by side.
struct Origin {
  static constexpr int kRows = 1, kUnits = 1, kWarpRows = kWarp / kBlockUnits;
  int block_row, block_unit, warp_row, unit;

  explicit FASTRNN_INLINE Origin(const Layer& p)
      : block_row(blockIdx.x % ceil_div(p.rows, kBlockRows) * kBlockRows),
        block_unit(blockIdx.x / ceil_div(p.rows, kBlockRows) * kBlockUnits),
        warp_row(thread() < kCells ? block_row + warp() * kWarpRows : p.rows),
        unit(block_unit + lane() % kBlockUnits) {}

  static FASTRNN_INLINE int row(int) { return lane() / kBlockUnits; }
};

// Gives each cell its product with each group of `weights`, which is [groups * H', stride].
template <int kGroups, class RowAt>
FASTRNN_INLINE void multiply(float (&products)[kGroups], const Layer& p, Origin origin,
                             Stored* weights, int stride, int depth, RowAt row_at) {
  constexpr int kLines = kGroups + 2, kBatch = 24 / kLines;  // 24 loads are in flight together
  const Piece* lines[kLines];
  FASTRNN_UNROLL for (int i = 0; i < kLines; ++i) {
    // A row past the last repeats it, and its sums are dropped.
    const int row = origin.block_row + (i - kGroups) * 8 + lane_g();
    const Index unit = i * p.padded_hidden + origin.block_unit + lane_g();
    Stored* line = i < kGroups ? weights + unit * stride : row_at(row < p.rows ? row : p.rows - 1);
    lines[i] = pieces(line) + warp() * 4 + lane_t();
  }

  float sums[kGroups][4] = {};
  const int slabs = depth / kPerSlab;
  FASTRNN_KEEP_LOOP for (int first = warp(); first < slabs; first += kBatch * kWarps) {
    Piece batch[kBatch][kLines];
    FASTRNN_UNROLL for (int j = 0; j < kBatch; ++j) {
      FASTRNN_UNROLL for (int i = 0; i < kLines; ++i) {
        if (first + j * kWarps < slabs) batch[j][i] = opaque(lines[i])[j * kWarps * 4];
      }
    }
    FASTRNN_UNROLL for (const Piece*& line : lines) line += kBatch * kWarps * 4;
    FASTRNN_UNROLL for (int j = 0; j < kBatch; ++j) {
      if (first + j * kWarps >= slabs) break;
      const WideSlab rows = WideSlab::of_lines(batch[j][kGroups], batch[j][kGroups + 1]);
      FASTRNN_UNROLL for (int i = 0; i < kGroups; ++i) {
        multiply_slab(sums[i], rows, batch[j][i]);
      }
    }
  }

  auto& parts = shared_memory<float[kWarps][kGroups][kCells]>();
  FASTRNN_UNROLL for (int i = 0; i < kGroups * 4; ++i) {
    parts[warp()][i / 4][i / 2 % 2 * 8 * kBlockUnits + lane() * 2 + i % 2] = sums[i / 4][i % 4];
  }
  __syncthreads();  // each cell needs every warp's part
  FASTRNN_UNROLL for (int i = 0; i < kGroups; ++i) {
    products[i] = 0.0f;
    FASTRNN_UNROLL for (auto& part : parts) products[i] += part[i][thread() % kCells];
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    skinny_forward(const Forward p, const int step) {
  const Origin origin(p);
  const ForwardStep rest(p, origin, step);
  Slots sums[1] = {};
  fetch_projected(p, Place{p, origin.warp_row + origin.row(0), origin.unit}.at(step), sums[0]);

  float products[kGates];
  multiply(products, p, origin, p.weights + p.padded_inputs, p.operand_width, p.padded_hidden,
           [&](int row) { return h_operand(p, step, row); });
  FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
    sums[0].values[Cell::hidden_slot(gate)] += products[gate];
  }
  if (origin.warp_row < p.rows) rest.finish(sums);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    skinny_backward(const Backward p, const int boundary) {
  const Origin origin(p);
  BackwardStep rest(p, origin, boundary, origin.warp_row + origin.row(0));

  float products[1];
  const int width = kGates * p.padded_hidden;
  multiply(products, p, origin, p.transposed, width, boundary < p.steps ? width : 0,
           [&](int row) { return gradient_operand(p, boundary, row); });
  if (origin.warp_row < p.rows) rest.finish(products);
}

}  // namespace fastrnn::cuda::skinny

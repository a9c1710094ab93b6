// A block for each row, with plain multiply-adds: for H up to 128, and few rows.
//
// A tensor core would multiply 8 rows to get one, and 8 rows to a block would leave most of the
// card idle. Four lanes share two units: each lane multiplies both by a quarter of the depth.
#include "cuda/kernels/persistent.cuh"

namespace fastrnn::cuda::persistent {

template <class Value>
using Four = Vector<Value, 4>;

// A thread's weights come in fours: for each gate and each of its 2 units, one to 16 of the depth.
// Those that the registers have no room for, in an LSTM of 128, lie in shared memory.
constexpr int kSpans = kHidden / 16, kFours = kGates * 2 * kSpans, kInRegisters = FASTRNN_FOURS;

// `kOperands` is 1 where all gates multiply h, and G where each multiplies its own gradient.
template <int kOperands>
class RowProduct {
 public:
  static constexpr int kBlockRows = 1, kRows = 1, kUnits = 1;

  // Two of the four lanes take a cell each.
  static FASTRNN_INLINE int first_row() { return 0; }
  static FASTRNN_INLINE int first_unit() { return quarter() < 2 ? unit(quarter()) : kHidden; }

  template <class Problem>
  explicit FASTRNN_INLINE RowProduct(const Problem& p) {
    FASTRNN_UNROLL for (int i = 0; i < kFours; ++i) {
      const Stored* line = weights_line(p, i / kSpans / 2, unit(i / kSpans % 2));
      const auto [four] = Four<Stored>::at(line + i % kSpans * 16 + quarter() * 4);
      // Pinned, or a bfloat16 would be widened anew at each step.
      FASTRNN_UNROLL for (int k = 0; k < 4; ++k) {
        weights(i).values[k] = sizeof(Stored) == 2 ? pinned(four[k]) : float(four[k]);
      }
    }
  }

  FASTRNN_INLINE void put(int step, const float (&values)[kOperands][1]) const {
    FASTRNN_UNROLL for (int i = 0; i < kOperands; ++i) {
      if (quarter() < 2) operands(step)[i].values[unit(quarter())] = Precision::round(values[i][0]);
    }
  }

  template <int kProducts>
  FASTRNN_INLINE void multiply(int step, float (&products)[kProducts][1]) {
    __syncthreads();  // each warp needs every warp's units
    float sums[kGates][2];
    FASTRNN_UNROLL for (int span = 0; span < kSpans; ++span) {
      FASTRNN_UNROLL for (int i = 0; i < 2 * kGates; ++i) {
        const float* operand = operands(step)[i / 2 % kOperands].values + span * 16 + quarter() * 4;
        const Four<float> a = weights(i * kSpans + span), b = Four<float>::at(operand);
        float& sum = sums[i / 2][i % 2];
        FASTRNN_UNROLL for (int k = 0; k < 4; ++k) {
          sum = span + k ? sum + a.values[k] * b.values[k] : a.values[k] * b.values[k];
        }
      }
    }
    FASTRNN_UNROLL for (int i = 2 * kProducts; i < 2 * kGates; ++i) {
      sums[0][i % 2] += sums[i / 2][i % 2];
    }
    FASTRNN_UNROLL for (int i = 0; i < kProducts; ++i) products[i][0] = add_quarters(sums[i]);
  }

 private:
  struct alignas(16) Operand {
    float values[kHidden];
  };

  // Lanes 2 apart take the quarters. Neighbours then read one address of shared memory, which
  // halves that load's time, and 8 lanes still read whole sectors of the weights.
  static FASTRNN_INLINE int quarter() { return lane() / 2 % 4; }
  static FASTRNN_INLINE int unit(int half) {
    return warp() * kMmaWide + half * 8 + lane() / 8 * 2 + lane() % 2;
  }

  static FASTRNN_INLINE auto& operands(unsigned step) {
    return shared_memory<Operand[2][kOperands]>()[step % 2];
  }

  FASTRNN_INLINE Four<float>& weights(int i) {
    auto* shared = reinterpret_cast<Four<float>*>(dynamic_shared_memory());
    return i < kInRegisters ? kept_[i] : shared[(i - kInRegisters) * kThreads + thread()];
  }

  // The whole sum of the unit that this lane takes.
  static FASTRNN_INLINE float add_quarters(const float (&sums)[2]) {
    const bool odd = quarter() % 2;
    const float half = (odd ? sums[1] : sums[0]) + exchange(odd ? sums[0] : sums[1], 2);
    return half + exchange(half, 4);
  }

  Four<float> kept_[kInRegisters];
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) row_forward(const Forward p) {
  RowProduct<1> product(p);
  forward(p, product);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) row_backward(const Backward p) {
  RowProduct<kGates> product(p);
  backward(p, product);
}

}  // namespace fastrnn::cuda::persistent

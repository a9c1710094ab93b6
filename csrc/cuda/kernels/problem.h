// A kernel's arguments. `fastrnn/_kernels/cuda/arguments.py` packs the same fields in this order.
//
// T steps, B rows, I inputs, H hidden units, G gates. A position is one row at one step, and there
// are fewer than 2^31. I' is I padded to whole slabs, and H' is H padded to a multiple of 32.
// Arrays are contiguous, and no output overlaps another array. The results, the saved arrays and
// the scratch are aligned to 16 bytes. The others are only if a kernel is compiled for that. A
// route has only the scratch that it uses, and the rest is null.
//
// NVRTC has no standard library, so nothing in this folder includes one.
#pragma once

#include "cuda/kernels/numerics.cuh"

namespace fastrnn::cuda {

using Cell = FASTRNN_CELL<Math>;
constexpr int kGates = Cell::kGates, kSlots = Cell::kSlots;
constexpr bool kHasC = Cell::kStates == 2, kCarries = Cell::kCarries;
// Some gate keeps its product with h apart from its product with x.
constexpr bool kSplitsProducts = kSlots > kGates;

// A unit's sums on their way to the cell, and then what backward needs of it: see cells.h.
struct alignas(kSlots == 4 ? 16 : 4) Slots {
  float values[kSlots];
};

// Words from one team's counter to the next: a cache line, so that teams do not slow each other.
constexpr int kCounterStride = 32;

struct Layer {
  int steps, rows, inputs, hidden;
  int step_stride, row_stride;  // in positions, which serves either `batch_first`
  int padded_inputs, padded_hidden;
  int packed_inputs;                // of `weights` and `operands`: I' on the cublas route, or 0
  int saved_inputs, saved_width;    // of `saved_h`: I' and I' + H', or 0 and H
  int partial_count;                // of `bias_partials`
  int teams, team_size, team_rows;  // see team.cuh
  const Stored* x;                  // [positions, I]
  const Stored* w_ih;               // [G * H, I]
  const Stored* w_hh;               // [G * H, H]
  // [positions, saved_width]: the h that entered each step, after any copy of x. Null saves
  // nothing.
  Stored* saved_h;
  float* saved_c;  // [positions, H]: the c that entered each step, if `kHasC`
  Slots* slots;    // [positions, H]
  // [H', G * H']: w_hh for backward, packed as the `weights` are. Forward fills it unless null.
  Stored* transposed;
  // [T + 1, B]: whether `done` of the step before, or `reset` of the step after. Forward fills it.
  unsigned char* closed;
};

// `c` is null unless `kHasC`.
struct Forward : Layer {
  const unsigned char *done, *reset;  // [positions], or null
  const Stored *b_ih, *b_hh;          // [G * H], or null
  const Stored *h0, *c0;              // [B, H]
  Stored* out;                        // [positions, H]
  Stored *h_n, *c_n;                  // [B, H]
  // Scratch. The first two are rounded for the products, and padded with zeros.
  Stored* weights;   // [G * H', packed_inputs + H']: any w_ih beside w_hh
  Stored* operands;  // [positions, I' + H']: x beside the h that enters the step
  float* carries;    // [B, H]: from one step to the next, if `kCarries`
  float* products;   // [B, G * H'] from cuBLAS; if `kSplitsProducts`, x's and then h's
  Word* counters;    // [teams, kCounterStride]
};

// A null input gradient counts as zero; a null output gradient is not computed.
struct Backward : Layer {
  const Stored* grad_out;             // [positions, H]
  const Stored *grad_h_n, *grad_c_n;  // [B, H]
  Stored* grad_x;                     // [positions, I]
  Stored *grad_h0, *grad_c0;          // [B, H]
  Stored* grad_weights;               // w_ih, w_hh, b_ih and b_hh, end to end
  // Scratch.
  Stored* grad_from_x;   // [positions, G * H]: of the input's products
  Stored* grad_from_h;   // likewise of the hidden state's, if `kSplitsProducts`
  Slots* bias_partials;  // [partial_count, H]: each line sums the gradients of some rows
  float* carries;        // [B, H]: the carry's gradient, from one step to the next
  float* products;       // [B, H] from cuBLAS
  float* partials;       // [2, B, team_size, padded H]: each member's part of the gradient of h
  Word* counters;        // [teams, kCounterStride]
  float* weight_sums;    // [G * H, I' + H'] from cuBLAS: the gradient of w_ih beside that of w_hh
};

}  // namespace fastrnn::cuda

// What the launcher and the kernels agree on: a kernel's arguments, and the shape of its launch.
//
// T steps, B rows, I inputs, H hidden units, G gates. A position is one row at one step, and there
// are fewer than 2^31. Arrays are contiguous and may be unaligned; no output overlaps another
// array. `Stored` is the tensors' dtype, and `void` in the launcher.
//
// NVRTC has no standard library, so nothing in this folder includes one.
#pragma once

#include "cells.h"

namespace fastrnn::cuda {

using Index = long long;

// A unit's sums on their way to the cell, and then what backward needs of it: see cells.h.
struct alignas(16) Slots {
  float values[kSlots];
};

template <class Stored>
struct Layer {
  int steps, rows, inputs, hidden;
  int step_stride, row_stride;  // in positions, which serves either `batch_first`
  const Stored* x;              // [positions, I]
  const unsigned char* closed;  // [T + 1, B], or null where no boundary is closed
  const Stored* w_ih;           // [G * H, I]
  const Stored* w_hh;           // [G * H, H]
  Slots* slots;                 // [positions, H], aligned
  Stored* saved_h;              // [positions, H]: the h that entered each step; null saves nothing
  float* saved_c;               // [positions, H]: likewise, in an LSTM
  float* carries;               // [B, H]: the carry or its gradient, from one launch to the next
  float* products;              // [B, G * H]: one step's product, where cuBLAS makes it
};

// `c` belongs to the LSTM, and is null for a GRU.
template <class Stored>
struct Forward : Layer<Stored> {
  float* from_x;   // [positions, G * H]: the input's products, where cuBLAS makes them
  float* rounded;  // on the library route in tf32: [B, H] for h, then room for x and both weights
  const Stored *b_ih, *b_hh;  // [G * H], or null
  const Stored *h0, *c0;      // [B, H]
  Stored* out;                // [positions, H]
  Stored *h_n, *c_n;          // [B, H]
};

// A null input gradient counts as zero; a null output gradient is not computed.
template <class Stored>
struct Backward : Layer<Stored> {
  const Stored* w_hh_transposed;      // [H, G * H], where our own kernels make the product
  const Stored* grad_out;             // [positions, H]
  const Stored *grad_h_n, *grad_c_n;  // [B, H]
  Stored* grad_from_x;                // [positions, G * H]: of the input's products
  Stored* grad_from_h;                // likewise of the hidden state's; the same array in an LSTM
  Stored* grad_x;                     // [positions, I]
  Stored *grad_h0, *grad_c0;          // [B, H]
  float* grad_weights;                // w_ih and w_hh, end to end
  // [B / 2, 2, G * H] on the persistent route: each pair of rows' part in both biases' gradients.
  float* bias_shares;
};

// A copy of an array, rounded to tf32.
struct Rounding {
  const void* from;
  float* to;
  Index count;
};

constexpr int ceil_div(int a, int b) { return a / b + (a % b != 0); }

// One `mma` multiplies 16 units by 8 rows. Rows take the narrow side, so that a small batch still
// spreads over many multiprocessors.
constexpr int kWarp = 32, kMmaUnits = 16, kMmaRows = 8;

// persistent.cu: a block takes 8 rows through every step, and each of its warps owns 16 units.
namespace persistent {
constexpr int kRows = kMmaRows;
constexpr int padded(int hidden) { return ceil_div(hidden, 32) * 32; }
constexpr int blocks(int rows) { return ceil_div(rows, kRows); }
constexpr int threads(int hidden) { return padded(hidden) / kMmaUnits * kWarp; }
constexpr int shared_bytes(int hidden, int boards, int element_bytes) {
  return 2 * boards * kRows * padded(hidden) * element_bytes;
}
}  // namespace persistent

// tile.cuh: a block multiplies some units of every gate by some rows, a line of 128 bytes at a
// time.
namespace tile {
constexpr int kUnits = 32, kRows = 64, kThreads = 256, kStages = 3, kLineBytes = 128;
constexpr Index blocks(int rows, int hidden) {
  return Index{ceil_div(rows, kRows)} * ceil_div(hidden, kUnits);
}
constexpr int shared_bytes(int gates) { return kStages * (gates * kUnits + kRows) * kLineBytes; }
}  // namespace tile

// library.cu: a thread for each unit of each row.
namespace library {
constexpr int kThreads = 128;
constexpr Index blocks(int rows, int hidden) { return Index{rows} * ceil_div(hidden, kThreads); }
}  // namespace library

}  // namespace fastrnn::cuda

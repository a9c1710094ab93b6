// What the CPU kernels are asked to compute: one layer in one direction.
//
// T steps, B rows, I inputs, H hidden units, G gates. Every array is contiguous and may be
// unaligned. No output overlaps another array.
#pragma once

#include <cstdint>

namespace fastrnn::cpu {

using Index = std::int64_t;

constexpr Index kCacheLine = 16;  // floats; also the widest vector of any instruction set

// Of every array of numbers but `saved`, whatever its pointer's type. Arithmetic is in float32.
enum class Format { kFloat32, kFloat16, kBfloat16 };

struct Layer {
  const char* cell;  // its `kName` in cells.h
  Format format;
  Index steps, rows, inputs, hidden;
  bool batch_first;      // arrays marked * are [B, T, ...] instead
  const float* x;        // [T, B, I] *
  const float* w_ih;     // [G * H, I]
  const float* w_hh;     // [G * H, H]
  float* saved;          // [T, B, slots + states, H]; null in a forward without gradients
  std::uint8_t* closed;  // [T + 1, B]: the boundaries that no state crosses; null likewise
};

// `c` is null unless the cell has two states.
struct Forward : Layer {
  const std::uint8_t* done;   // [T, B] *, or null; closes the boundary after its step
  const std::uint8_t* reset;  // [T, B] *, or null; closes the boundary before its step
  const float *b_ih, *b_hh;   // [G * H], or null
  const float *h0, *c0;       // [B, H]
  float* out;                 // [T, B, H] *
  float *h_n, *c_n;           // [B, H]
};

// A null input gradient counts as zero; a null output gradient is not computed.
struct Backward : Layer {
  const float* grad_out;             // [T, B, H] *
  const float *grad_h_n, *grad_c_n;  // [B, H]
  float* grad_x;                     // [T, B, I] *
  float *grad_h0, *grad_c0;          // [B, H]
  float* grad_weights;               // w_ih, w_hh, b_ih and b_hh, end to end
};

[[noreturn]] void throw_unknown_cell(const char* name);

}  // namespace fastrnn::cpu

// The forward time loop: both products, the cell and the reset, a block of rows at a time.
#pragma once

#include "cpu/gemm.h"
#include "cpu/plan.h"

namespace fastrnn::cpu {
namespace {

template <class Cell>
class ForwardPass {
  static constexpr Index kChunkPositions = 48;
  // With no more positions than this in the whole call, packing the weights does not pay.
  static constexpr Index kFewPositions = 4;
  enum Side { kInput, kHidden };

 public:
  ForwardPass(const Forward& problem, int threads)
      : p(problem), plan(problem, Cell::kGates, threads, kChunkPositions) {
    expect_first_write(p.saved, p.steps * p.rows * (kSlots + Cell::kStates) * plan.padded);
    expect_first_write(p.out, p.steps * p.rows * p.hidden);
  }

  void run(int thread) {
    prepare_weights(Range{0, p.hidden}.share(thread, plan.threads, kPanel));
    plan.wait_for_all();
    const Worker me = plan.worker(p, thread);
    for (Index row = me.rows.begin; row < me.rows.end; row += plan.block_rows) {
      run_block(me, {row, min(row + plan.block_rows, me.rows.end)});
    }
  }

  const Forward& p;
  const Plan plan;

 private:
  const bool packed = p.steps * p.rows > kFewPositions;
  const PackedScratch w_ih{packed * Cell::kGates, p.inputs, p.hidden};
  const PackedScratch w_hh{packed * Cell::kGates, p.hidden, p.hidden};
  const Scratch biases{kSlots, 1, plan.padded};
  const Scratch inputs{plan.threads, plan.positions, p.inputs};
  const Scratch sums{plan.teams, plan.positions, kSlots * plan.padded};
  // Two of h, since a member writes the next one while others still read the last.
  const Scratch states{2 * plan.teams, plan.block_rows, plan.padded};
  const Scratch carries{plan.teams, plan.block_rows, plan.padded};

  ConstMatrix weights(Side side, int gate, Index unit) const {
    const ConstMatrix all =
        side == kInput ? ConstMatrix{p.w_ih, p.inputs} : ConstMatrix{p.w_hh, p.hidden};
    return all.at(gate * p.hidden + unit, 0);
  }

  void prepare_weights(Range units) const {
    if (!units.size()) return;
    auto bias = [&](int slot) { return biases[slot][0] + units.begin; };
    for (int slot = 0; slot < kSlots; ++slot) zero(bias(slot), round_up(units.size(), kLanes));
    for (int gate = 0; gate < Cell::kGates; ++gate) {
      const Index first = gate * p.hidden + units.begin;
      if (p.b_ih) add(bias(gate), p.b_ih + first, units.size());
      if (p.b_hh) add(bias(Cell::hidden_slot(gate)), p.b_hh + first, units.size());
      if (!packed) continue;
      w_ih[gate]
          .from(units.begin)
          .pack_transposed(weights(kInput, gate, units.begin), units.size());
      w_hh[gate]
          .from(units.begin)
          .pack_transposed(weights(kHidden, gate, units.begin), units.size());
    }
  }

  // Adds one side's products into `slots`. The first product into a slot starts from its bias.
  void project(const Worker& me, Side side, Matrix slots, ConstMatrix from, Index rows) const {
    const Index unit = me.units.begin;
    for (int gate = 0; gate < Cell::kGates; ++gate) {
      const int slot = side == kInput ? gate : Cell::hidden_slot(gate);
      const Matrix to = slots.at(0, slot * plan.padded + unit);
      const bool first = side == kInput || slot >= Cell::kGates;
      const ConstMatrix start = first ? ConstMatrix{biases[slot][0] + unit, 0} : to;
      if (packed) {
        gemm(to, start, from, (side == kInput ? w_ih : w_hh)[gate].from(unit), rows, me.unit_span);
      } else {
        const ConstMatrix w = weights(side, gate, unit);
        gemm_unpacked(to, start, from, w, rows, me.units.size(), w.stride);
      }
    }
  }

  void run_block(const Worker& me, Range block) const {
    const Index rows = block.size();
    const Matrix x = inputs[me.thread], carry = carries[me.team];
    auto h = [&](Index boundary) { return states[2 * me.team + boundary % 2]; };

    for (Index i = 0, row = block.begin; i < rows; ++i, ++row) {
      const bool open = !is_closed(p, 0, row);
      load_state(h(0)[i], open ? p.h0 : nullptr, p, row, me);
      load_state(carry[i], !open ? nullptr : Cell::kStates == 2 ? p.c0 : p.h0, p, row, me);
    }
    plan.wait_for_team();

    for (Index first = 0; first < p.steps; first += plan.chunk_steps) {
      const Index steps = min(plan.chunk_steps, p.steps - first);
      for (Index i = 0; i < steps * rows; ++i) {
        copy(x[i], p.x + position(p, first + i / rows, block.begin + i % rows) * p.inputs,
             p.inputs);
      }
      project(me, kInput, sums[me.team], x, steps * rows);

      for (Index step = first; step < first + steps; ++step) {
        const Matrix slots = sums[me.team].at((step - first) * rows, 0);
        project(me, kHidden, slots, h(step), rows);
        for (Index i = 0; i < rows; ++i) {
          advance(me, step, block.begin + i, slots[i], h(step)[i], h(step + 1)[i], carry[i]);
        }
        plan.wait_for_team();
      }
    }

    for (Index i = 0; i < rows; ++i) {
      store_state(p.h_n, h(p.steps)[i], p, block.begin + i, me);
      store_state(p.c_n, carry[i], p, block.begin + i, me);
    }
  }

  // Takes one row through its cell and over the boundary after it.
  FASTRNN_INLINE void advance(const Worker& me, Index step, Index row, const float* row_sums,
                              const float* h, float* h_next, float* carry) const {
    const Index padded = plan.padded;
    const Range units = me.units;
    const Matrix saved = p.saved ? saved_at<Cell>(p, plan, step, row) : Matrix{};
    for (Index unit = units.begin; unit < units.end; unit += kLanes) {
      Vec slots[kSlots];
      FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) slots[s] = load(row_sums + s * padded + unit);
      const Vec entering = load(carry + unit);
      Vec leaving = entering;
      store(h_next + unit, Cell::forward(slots, leaving));
      store(carry + unit, leaving);
      if (!saved.data) continue;
      FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) store(saved[s] + unit, slots[s]);
      store(saved[kSlots] + unit, load(h + unit));
      if (Cell::kStates == 2) store(saved[kSlots + 1] + unit, entering);
    }
    if (saved.data && units.end == p.hidden && p.hidden < padded) {
      for (int s = 0; s < kSlots + Cell::kStates; ++s) zero(saved[s] + p.hidden, padded - p.hidden);
    }
    store_state(p.out, h_next, p, position(p, step, row), me);
    if (is_closed(p, step + 1, row)) {
      zero(h_next + units.begin, me.unit_span);
      zero(carry + units.begin, me.unit_span);
    }
  }
};

}  // namespace
}  // namespace fastrnn::cpu

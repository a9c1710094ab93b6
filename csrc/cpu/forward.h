// The forward time loop: both products, the cell and the reset, a block of rows at a time.
#pragma once

#include "cpu/gemm.h"
#include "cpu/plan.h"

namespace fastrnn::cpu {
namespace {

template <template <class> class Cell>
class ForwardPass {
  using Kind = Cell<Math<Bundle<1>>>;
  static constexpr Index kChunkPositions = 48;
  // Weights that no more tiles than this will read are not worth packing.
  static constexpr Index kFewTiles = 2;
  enum Side { kInput, kHidden };

 public:
  ForwardPass(const Forward& problem, int threads)
      : p(problem), plan(problem, Kind::kGates, threads, kChunkPositions) {
    expect_first_write(p.saved, p.steps * p.rows * (kSlots + Kind::kStates) * p.hidden);
    expect_first_write(p.out, p.steps * p.rows * p.hidden);
  }

  void run(int thread) {
    prepare_weights(Range{0, p.hidden}.share(thread, plan.threads, kPanel));
    plan.wait_for_other_teams();
    Worker me = plan.worker(p, thread);
    for (Index row = me.rows.begin; row < me.rows.end; row += plan.block_rows) {
      run_block(me, plan.block(me, row));
    }
  }

  const Forward& p;
  const Plan plan;

 private:
  const bool packed[2] = {ceil_div(p.steps * p.rows, kTileRows) > kFewTiles,
                          p.steps * ceil_div(p.rows, kTileRows) > kFewTiles};
  const PackedScratch panels[2] = {{packed[kInput] * Kind::kGates, p.inputs, p.hidden},
                                   {packed[kHidden] * Kind::kGates, p.hidden, p.hidden}};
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
    for (int gate = 0; gate < Kind::kGates; ++gate) {
      const Index first = gate * p.hidden + units.begin;
      if (p.b_ih) add(bias(gate), p.b_ih + first, units.size());
      if (p.b_hh) add(bias(Kind::hidden_slot(gate)), p.b_hh + first, units.size());
      for (const Side side : {kInput, kHidden}) {
        if (!packed[side]) continue;
        const Panels mine = panels[side][gate].from(units.begin);
        mine.pack_transposed(weights(side, gate, units.begin), units.size());
      }
    }
  }

  // Adds one side's products into `slots`. The first product into a slot starts from its bias.
  void project(Worker& me, Side side, Matrix slots, ConstMatrix from, Index rows) const {
    const Index unit = me.units.begin;
    for (int gate = 0; gate < Kind::kGates; ++gate) {
      const int slot = side == kInput ? gate : Kind::hidden_slot(gate);
      const Matrix to = slots.at(0, slot * plan.padded + unit);
      const bool first = side == kInput || slot >= Kind::kGates;
      const ConstMatrix start = first ? ConstMatrix{biases[slot][0] + unit, 0} : to;
      if (packed[side]) {
        gemm(to, start, from, panels[side][gate].from(unit), rows, me.unit_span, me.ahead);
      } else {
        const ConstMatrix w = weights(side, gate, unit);
        gemm_unpacked(to, start, from, w, rows, me.units.size(), w.stride);
      }
    }
  }

  void run_block(Worker& me, Range block) const {
    const Index rows = block.size();
    const Matrix x = inputs[me.thread], carry = carries[me.team];
    auto h = [&](Index boundary) { return states[2 * me.team + boundary % 2]; };

    for (Index i = 0, row = block.begin; i < rows; ++i, ++row) {
      const bool open = !is_closed(p, 0, row);
      load_state(h(0)[i], open ? p.h0 : nullptr, p, row, me);
      load_state(carry[i], !open ? nullptr : Kind::kStates == 2 ? p.c0 : p.h0, p, row, me);
    }
    look_ahead(me, block, 0);
    plan.wait_for_team();

    for (Index first = 0; first < p.steps; first += plan.chunk_steps) {
      const Index steps = min(plan.chunk_steps, p.steps - first);
      for (Index i = 0; i < steps * rows; ++i) {
        copy(x[i], at_step(p, p.x, p.inputs, first + i / rows)[block.begin + i % rows], p.inputs);
      }
      project(me, kInput, sums[me.team], x, steps * rows);

      for (Index step = first; step < first + steps; ++step) {
        const Matrix slots = sums[me.team].at((step - first) * rows, 0);
        project(me, kHidden, slots, h(step), rows);
        for (Index i = 0; i < rows; ++i) {
          advance(me, step, block.begin + i, slots[i], h(step)[i], h(step + 1)[i], carry[i]);
        }
        if (step + 1 < p.steps) look_ahead(me, block, step + 1);
        if (step + 1 < p.steps || block.end < me.rows.end) plan.wait_for_team();
      }
    }

    for (Index i = 0; i < rows; ++i) {
      store_state(p.h_n, h(p.steps)[i], p, block.begin + i, me);
      store_state(p.c_n, carry[i], p, block.begin + i, me);
    }
  }

  // Queues what `step` will write, and what will be read next.
  void look_ahead(Worker& me, Range block, Index step) const {
    const Range inputs{0, p.inputs}, next = plan.block(me, block.end);
    me.ahead.clear();
    expect_step<Kind>(p, p.out, step, block, me);
    if (step + plan.chunk_steps < p.steps) {
      me.ahead.add(at_step(p, p.x, p.inputs, step + plan.chunk_steps), block, inputs);
    } else if (step + 1 == p.steps) {
      for (const float* state : {p.h_n, p.c_n}) me.ahead.add({state, p.hidden}, block, me.units);
      for (const float* state : {p.h0, p.c0}) me.ahead.add({state, p.hidden}, next, me.units);
      me.ahead.add(at_step(p, p.x, p.inputs, 0), next, inputs);
    }
  }

  // Takes one row through its cell and over the boundary after it.
  FASTRNN_INLINE void advance(const Worker& me, Index step, Index row, const float* row_sums,
                              const float* h, float* h_next, float* carry) const {
    const Index padded = plan.padded, hidden = p.hidden;
    const Matrix saved = p.saved ? saved_at<Kind>(p, step, row) : Matrix{};
    float* const out = at_step(p, p.out, hidden, step)[row];
    const bool closed = is_closed(p, step + 1, row);
    for_each_bundle(me.units, [&](auto bundle, Index unit) FASTRNN_INLINE_LAMBDA {
      using Value = decltype(bundle);
      const Index left = hidden - unit;
      Value slots[kSlots];
      FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) {
        slots[s] = Value::load(row_sums + s * padded + unit);
      }
      Value carried = Value::load(carry + unit);
      if (saved.data) {
        Value::load(h + unit).store(saved[kSlots] + unit, left);
        if (Kind::kStates == 2) carried.store(saved[kSlots + 1] + unit, left);
      }
      const Value result = Cell<Math<Value>>::forward(slots, carried);
      result.store(out + unit, left);
      result.store(h_next + unit);
      carried.store(carry + unit);
      if (!saved.data) return;
      FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) slots[s].store(saved[s] + unit, left);
    });
    if (closed) {
      zero(h_next + me.units.begin, me.unit_span);
      zero(carry + me.units.begin, me.unit_span);
    }
  }
};

}  // namespace
}  // namespace fastrnn::cpu

// The forward time loop: both products, the cell and the reset, a block of rows at a time.
#pragma once

#include "cpu/halves.h"
#include "cpu/plan.h"
#include "cpu/unpacked.h"

namespace fastrnn::cpu {
namespace {

class ForwardPass {
  static constexpr Index kChunkPositions = 48;
  // Weights that pass through no more products than this are not worth a packed copy.
  static constexpr Index kFewPasses = 2;

 public:
  // All that depends on the cell.
  struct Code {
    CellRecord cell;
    void (ForwardPass::*cells)(const Worker&, Index, Range, ConstMatrix, ConstMatrix, Matrix,
                               Matrix) const;
  };

  template <template <class> class Cell>
  static constexpr Code code_for() {
    return {CellRecord::of<Cell>(), &ForwardPass::forward_cells<Cell>};
  }

  ForwardPass(const Forward& problem, const Code& code, int threads)
      : p(problem),
        cell(code.cell),
        cells(code.cells),
        plan(problem, cell.gates, threads, kChunkPositions) {
    arena.allocate();
    expect_first_write(p.saved, p.steps * p.rows * cell.saved_rows() * p.hidden);
    expect_first_write(p.out, p.steps * p.rows * p.hidden);
  }

  void work(int thread) {
    prepare_weights(thread, Range{0, p.hidden}.share(thread, plan.threads, kPanel));
    plan.wait_for_other_teams();
    Worker me = plan.worker(p, thread);
    for (Index row = me.rows.begin; row < me.rows.end; row += plan.block_rows) {
      unroll_block(me, plan.block(me, row));
    }
  }

  const Forward& p;
  const CellRecord cell;
  const decltype(Code::cells) cells;
  const Plan plan;

 private:
  // With one step in a chunk, the two sides' products are summed as one.
  const bool together = plan.chunk_steps == 1;
  const Index blocks = ceil_div(ceil_div(p.rows, plan.teams), plan.block_rows);
  const bool packed[2] = {blocks * ceil_div(p.steps, plan.chunk_steps) > kFewPasses,
                          blocks * p.steps > kFewPasses};
  Arena arena;
  const PackedScratch panels[2] = {{arena, packed[kInput] * cell.gates, p.inputs, p.hidden},
                                   {arena, packed[kHidden] * cell.gates, p.hidden, p.hidden}};
  const bool wide = p.format == Format::kFloat32;
  const Scratch widened{arena, wide ? 0 : plan.threads, 1, kPanel * (p.inputs + p.hidden)};
  const Scratch biases{arena, cell.slots, 1, plan.padded};
  const Scratch inputs{arena, plan.threads, plan.positions, p.inputs};
  const Scratch sums{arena, plan.teams, plan.positions, cell.slots * plan.padded};
  // Two of h, since a member writes the next one while others still read the last.
  const Scratch states{arena, 2 * plan.teams, plan.block_rows, plan.padded};
  const Scratch carries{arena, plan.teams, plan.block_rows, plan.padded};

  // Calls `use(piece)` for pieces of `units` whose weights `rows_of` can give at once.
  template <class Use>
  void for_each_piece(Range units, const Use& use) const {
    for (const Index size = wide ? units.size() : kPanel; units.size() > 0; units.begin += size) {
      use(Range{units.begin, min(units.begin + size, units.end)});
    }
  }

  // The rows of a gate's weights for a piece of the units, in float32.
  ConstMatrix rows_of(int thread, Side side, int gate, Range piece) const {
    if (wide) return weights(p, side, gate).at(piece.begin, 0);
    const ConstMatrix all = weights(p, side, 0);
    const Index first = (gate * p.hidden + piece.begin) * all.stride;
    float* const to = widened[thread][0] + (side == kHidden) * kPanel * p.inputs;
    widen(p.format, to, reinterpret_cast<const Half*>(all.data) + first, piece.size() * all.stride);
    return {to, all.stride};
  }

  void prepare_weights(int thread, Range units) const {
    if (!units.size()) return;
    auto bias = [&](int slot) { return biases[slot][0] + units.begin; };
    for (int slot = 0; slot < cell.slots; ++slot) zero(bias(slot), round_up(units.size(), kLanes));
    for (int gate = 0; gate < cell.gates; ++gate) {
      const Index first = gate * p.hidden + units.begin;
      if (p.b_ih) add(bias(gate), p.b_ih + first, units.size());
      if (p.b_hh) add(bias(cell.hidden_slots[gate]), p.b_hh + first, units.size());
      for (const Side side : {kInput, kHidden}) {
        if (!packed[side]) continue;
        for_each_piece(units, [&](Range piece) {
          const Panels mine = panels[side][gate].from(piece.begin);
          mine.pack_transposed(rows_of(thread, side, gate, piece), piece.size());
        });
      }
    }
  }

  // Adds the products of `x` and of `h` into `slots`. Either may be left to another call, and the
  // first product into a slot starts from its bias. Every other step takes the slots from the last,
  // whose weights are still in cache.
  void project(Worker& me, Matrix slots, ConstMatrix x, ConstMatrix h, Index rows,
               bool flip) const {
    for (int i = 0; i < cell.slots; ++i) {
      const int slot = flip ? cell.slots - 1 - i : i;
      const bool first = x.data || slot >= cell.gates;
      auto sum = [&](Range units, auto terms, auto weights_of) {
        if (x.data && slot < cell.gates) terms.add(x, weights_of(kInput, slot));
        for (int gate = 0; gate < cell.gates && h.data; ++gate) {
          if (cell.hidden_slots[gate] == slot) terms.add(h, weights_of(kHidden, gate));
        }
        const Matrix to = slots.at(0, slot * plan.padded + units.begin);
        const ConstMatrix start = first ? ConstMatrix{biases[slot][0] + units.begin, 0} : to;
        if (terms.begin() != terms.end()) gemm({to, start, rows, units.size()}, terms, me.ahead);
      };
      if (packed[h.data ? kHidden : kInput]) {
        sum(me.units, Terms<Panels>(),
            [&](Side side, int gate) { return panels[side][gate].from(me.units.begin); });
      } else {
        for_each_piece(me.units, [&](Range piece) {
          sum(piece, Terms<Columns>(), [&](Side side, int gate) {
            return Columns{rows_of(me.thread, side, gate, piece), width(p, side)};
          });
        });
      }
    }
  }

  void unroll_block(Worker& me, Range block) const {
    const Index rows = block.size();
    const Matrix x = inputs[me.thread], carry = carries[me.team];
    auto h = [&](Index boundary) { return states[2 * me.team + boundary % 2]; };

    for (Index i = 0, row = block.begin; i < rows; ++i, ++row) {
      const bool open = !is_closed(p, 0, row);
      load_state(h(0)[i], open ? p.h0 : nullptr, p, row, me);
      load_state(carry[i], !open ? nullptr : cell.states == 2 ? p.c0 : p.h0, p, row, me);
    }
    look_ahead(me, block, 0);
    plan.wait_for_team();

    for (Index first = 0; first < p.steps; first += plan.chunk_steps) {
      const Index steps = min(plan.chunk_steps, p.steps - first);
      for (Index step = 0; step < steps; ++step) {
        const ConstMatrix from = at_step(p, p.x, p.inputs, first + step).at(block.begin, 0);
        for (Index i = 0; i < rows; ++i) copy(x[step * rows + i], from[i], p.inputs);
      }
      if (!together) project(me, sums[me.team], x, {}, steps * rows, false);

      for (Index step = first; step < first + steps; ++step) {
        const Matrix slots = sums[me.team].at((step - first) * rows, 0);
        project(me, slots, together ? x : Matrix{}, h(step), rows, step % 2);
        (this->*cells)(me, step, block, slots, h(step), h(step + 1), carry);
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
    expect_step(p, cell, p.out, step, block, me);
    if (step + plan.chunk_steps < p.steps) {
      me.ahead.add(at_step(p, p.x, p.inputs, step + plan.chunk_steps), block, inputs);
    } else if (step + 1 == p.steps) {
      for (const float* state : {p.h_n, p.c_n}) me.ahead.add({state, p.hidden}, block, me.units);
      for (const float* state : {p.h0, p.c0}) me.ahead.add({state, p.hidden}, next, me.units);
      me.ahead.add(at_step(p, p.x, p.inputs, 0), next, inputs);
    }
    me.ahead.spread_over(block.size() * cell.gates * me.unit_span *
                         (p.hidden + together * p.inputs));
  }

  // Takes a block through its cells, and over the boundary after them.
  template <template <class> class Cell>
  void forward_cells(const Worker& me, Index step, Range block, ConstMatrix sums, ConstMatrix h,
                     Matrix h_next, Matrix carries) const {
    const Index padded = plan.padded, hidden = p.hidden;
    const Range units = me.units;
    const Matrix outputs = at_step(p, p.out, hidden, step).at(block.begin, 0);
    const Matrix records = p.saved ? saved_at(p, cell, step, block.begin) : Matrix{};
    for (Index i = 0; i < block.size(); ++i) {
      float* const carry = carries[i];
      for_each_bundle(units, [&](auto bundle, Index unit, Index floats) FASTRNN_INLINE_LAMBDA {
        using Value = decltype(bundle);
        using Kind = Cell<Math<Value>>;
        constexpr int kSlots = Kind::kSlots;
        Value slots[kSlots];
        FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) {
          slots[s] = Value::load(sums[i] + s * padded + unit);
        }
        const Value entered = Kind::kCarries ? Value::load(carry + unit) : 0.0f;
        Value carried = entered;
        const Value result = Kind::forward(slots, carried);
        result.store(outputs[i] + unit, floats);
        result.store(h_next[i] + unit);
        if (Kind::kCarries) carried.store(carry + unit);
        if (!records.data) return;
        const Matrix saved = records.at(i * (kSlots + Kind::kStates), unit);
        FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) slots[s].store(saved[s], floats);
        Value::load(h[i] + unit).store(saved[kSlots], floats);
        if (Kind::kStates == 2) entered.store(saved[kSlots + 1], floats);
      });
    }
    for_each_closed(p, step + 1, block, [&](Index i) { clear(me, h_next[i], carries[i]); });
  }
};

}  // namespace
}  // namespace fastrnn::cpu

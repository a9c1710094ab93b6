// The backward time loop. Only the state's gradient needs a product at every step; the input's
// and the weights' follow once a chunk, while the gates' gradients are still in cache.
#pragma once

#include "cpu/plan.h"
#include "cpu/unpacked.h"

namespace fastrnn::cpu {
namespace {

class BackwardPass {
  // Longer than forward's, since each chunk reads and writes the whole of the weights' gradient.
  static constexpr Index kChunkPositions = 96;
  // Weights that no more positions than this will read are not worth a packed copy.
  static constexpr Index kFewPositions = 8;

  // The positions of a block of rows over some steps, numbered step after step.
  struct Chunk {
    Range steps, rows;

    Index size() const { return steps.size() * rows.size(); }

    template <class Use>
    FASTRNN_INLINE void for_each(const Use& use) const {
      for (Index i = 0, step = steps.begin; step < steps.end; ++step) {
        for (Index row = rows.begin; row < rows.end; ++row) use(i++, step, row);
      }
    }
  };

 public:
  // All that depends on the cell.
  struct Code {
    CellRecord cell;
    void (BackwardPass::*cells)(const Worker&, Index, Range, Matrix, ConstMatrix, Matrix) const;
  };

  template <template <class> class Cell>
  static constexpr Code code_for() {
    return {CellRecord::of<Cell>(), &BackwardPass::backward_cells<Cell>};
  }

  BackwardPass(const Backward& problem, const Code& code, int threads)
      : p(problem),
        cell(code.cell),
        cells(code.cells),
        plan(problem, cell.gates, threads, kChunkPositions) {
    arena.allocate();
    expect_first_write(p.grad_x, p.steps * p.rows * p.inputs);
    expect_first_write(p.grad_weights, weight_count);
  }

  void work(int thread) {
    pack_weights(thread);
    plan.wait_for_other_teams();
    Worker me = plan.worker(p, thread);
    for (Index row = me.rows.begin; row < me.rows.end; row += plan.block_rows) {
      unroll_block(me, plan.block(me, row));
    }
    if (!p.grad_weights || plan.teams == 1) return;
    plan.wait_for_other_teams();
    const Range mine = Range{0, weight_count}.share(thread, plan.threads, kCacheLine);
    for (int team = 1; team < plan.teams; ++team) {
      add(p.grad_weights + mine.begin, grad_weights_of(team) + mine.begin, mine.size());
    }
  }

  const Backward& p;
  const CellRecord cell;
  const decltype(Code::cells) cells;
  const Plan plan;

 private:
  const Index gate_rows = cell.gates * p.hidden;
  const Index weight_count = gate_rows * (p.inputs + p.hidden + 2);
  // Nobody may need the gradient that leaves the first step.
  const Index hidden_steps = p.steps - !p.grad_h0;
  const bool packed[2] = {p.grad_x && p.steps * p.rows > kFewPositions,
                          hidden_steps * p.rows > kFewPositions};
  Arena arena;
  const PackedScratch panels[2] = {{arena, packed[kInput] * cell.gates, p.hidden, p.inputs},
                                   {arena, packed[kHidden] * cell.gates, p.hidden, p.hidden}};
  const Scratch grad_states{arena, plan.teams, plan.block_rows, plan.padded};
  const Scratch grad_carries{arena, plan.teams, plan.block_rows, plan.padded};
  const Scratch grad_sums{arena, plan.teams, plan.positions, cell.slots * plan.padded};
  const Scratch grad_inputs{arena, p.grad_x ? plan.teams : 0, plan.positions, p.inputs + kLanes};
  const PackedScratch operands{arena, plan.threads, plan.positions, max(p.inputs, p.hidden)};
  const Scratch other_grad_weights{arena, p.grad_weights ? plan.teams - 1 : 0, 1, weight_count};

  float* grad_weights_of(int team) const {
    return team ? other_grad_weights[team - 1][0] : p.grad_weights;
  }

  void pack_weights(int thread) const {
    for (const Side side : {kInput, kHidden}) {
      const Range columns = Range{0, width(p, side)}.share(thread, plan.threads, kPanel);
      for (int gate = 0; gate < cell.gates && packed[side] && columns.size(); ++gate) {
        const Panels mine = panels[side][gate].from(columns.begin);
        mine.pack(weights(p, side, gate).at(0, columns.begin), columns.size());
      }
    }
  }

  // Takes the gates' gradients back through one side's weights, into `columns` of `to`. Every other
  // step takes the gates from the last, whose weights are still in cache.
  void project(Worker& me, Side side, Matrix to, ConstMatrix slots, Index rows, Range columns,
               bool flip) const {
    auto sum = [&](auto terms, auto weights_of) {
      for (int i = 0; i < cell.gates; ++i) {
        const int gate = flip ? cell.gates - 1 - i : i;
        const int slot = side == kInput ? gate : cell.hidden_slots[gate];
        terms.add(slots.at(0, slot * plan.padded), weights_of(gate));
      }
      gemm({to.at(0, columns.begin), kZero, rows, columns.size()}, terms, me.ahead);
    };
    if (packed[side]) {
      sum(Terms<Panels>(), [&](int gate) { return panels[side][gate].from(columns.begin); });
    } else {
      sum(Terms<Rows>(),
          [&](int gate) { return Rows{weights(p, side, gate).at(0, columns.begin), p.hidden}; });
    }
  }

  void unroll_block(Worker& me, Range block) const {
    const Index rows = block.size();
    const Matrix grad_h = grad_states[me.team], grad_carry = grad_carries[me.team];
    for (Index i = 0; i < rows; ++i) {
      load_state(grad_h[i], p.grad_h_n, p, block.begin + i, me);
      load_state(grad_carry[i], p.grad_c_n, p, block.begin + i, me);
    }
    auto cross = [&](Index boundary) {
      for_each_closed(p, boundary, block, [&](Index i) { clear(me, grad_h[i], grad_carry[i]); });
    };

    for (Index end = p.steps; end > 0; end -= plan.chunk_steps) {
      const Chunk chunk{{max(end - plan.chunk_steps, 0), end}, block};
      for (Index step = end - 1; step >= chunk.steps.begin; --step) {
        const Matrix slots = grad_sums[me.team].at((step - chunk.steps.begin) * rows, 0);
        cross(step + 1);
        (this->*cells)(me, step, block, slots, grad_h, grad_carry);
        look_ahead(me, block, step);
        plan.wait_for_team();
        if (step == 0 && !p.grad_h0) break;
        project(me, kHidden, grad_h, slots, rows, me.units, step % 2);
      }
      if (p.grad_x) write_grad_x(me, chunk);
      if (p.grad_weights) add_grad_weights(me, chunk);
      plan.wait_for_team();  // the next chunk overwrites the gates' gradients
    }

    cross(0);
    for (Index i = 0; i < rows; ++i) {
      if (cell.states == 1) {  // the carry is h, or its gradient has stayed zero
        add(grad_h[i] + me.units.begin, grad_carry[i] + me.units.begin, me.units.size());
      }
      store_state(p.grad_h0, grad_h[i], p, block.begin + i, me);
      store_state(p.grad_c0, grad_carry[i], p, block.begin + i, me);
    }
  }

  // Queues what the products of `step` will touch, and what the next cell will read.
  void look_ahead(Worker& me, Range block, Index step) const {
    me.ahead.clear();
    me.ahead.add(at_step(p, p.grad_x, p.inputs, step), block, {0, p.inputs});
    if (p.grad_weights) me.ahead.add(at_step(p, p.x, p.inputs, step), block, {0, p.inputs});
    if (step) {
      expect_step(p, cell, p.grad_out, step - 1, block, me);
    } else {
      expect_step(p, cell, p.grad_out, p.steps - 1, plan.block(me, block.end), me);
    }
    const Index products = plan.chunk_steps == 1 && p.grad_weights ? 2 : 1;
    me.ahead.spread_over(products * block.size() * cell.gates * me.unit_span * p.hidden);
  }

  // Takes a block back through its cells.
  template <template <class> class Cell>
  void backward_cells(const Worker& me, Index step, Range block, Matrix sums, ConstMatrix grad_h,
                      Matrix grad_carry) const {
    const Index padded = plan.padded;
    const Range units = me.units;
    const ConstMatrix records = saved_at(p, cell, step, block.begin);
    const ConstMatrix grad_out = at_step(p, p.grad_out, p.hidden, step);
    for (Index i = 0; i < block.size(); ++i) {
      for_each_bundle(units, [&](auto bundle, Index unit, Index floats) FASTRNN_INLINE_LAMBDA {
        using Value = decltype(bundle);
        using Kind = Cell<Math<Value>>;
        constexpr int kSlots = Kind::kSlots;
        const ConstMatrix saved = records.at(i * (kSlots + Kind::kStates), unit);
        Value slots[kSlots];
        FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) slots[s] = Value::load(saved[s], floats);
        const Value carry = Value::load(saved[kSlots + Kind::kStates - 1], floats);
        Value grad = Value::load(grad_h[i] + unit), carried = Value::load(grad_carry[i] + unit);
        if (grad_out.data) grad += Value::load(grad_out[block.begin + i] + unit, floats);
        Kind::backward(slots, carry, grad, carried);
        if (Kind::kCarries) carried.store(grad_carry[i] + unit);
        FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) slots[s].store(sums[i] + s * padded + unit);
      });
    }
  }

  void write_grad_x(Worker& me, const Chunk& chunk) const {
    const Range columns = Range{0, p.inputs}.share(me.thread % plan.members, plan.members, kPanel);
    if (!columns.size()) return;
    const Matrix mine = grad_inputs[me.team].at(0, columns.begin);
    project(me, kInput, grad_inputs[me.team], grad_sums[me.team], chunk.size(), columns, false);
    chunk.for_each([&](Index i, Index step, Index row) {
      copy(at_step(p, p.grad_x, p.inputs, step)[row] + columns.begin, mine[i], columns.size());
    });
  }

  void add_grad_weights(Worker& me, const Chunk& chunk) const {
    const Matrix grad_w_ih{grad_weights_of(me.team), p.inputs};
    const Matrix grad_w_hh{grad_w_ih[gate_rows], p.hidden};
    const Panels operand{operands[me.thread].data, chunk.size()};
    const bool first = chunk.rows.begin == me.rows.begin && chunk.steps.end == p.steps;

    auto add_gate = [&](Matrix grad_w, int gate, int slot) {
      const Matrix to = grad_w.at(gate * p.hidden + me.units.begin, 0);
      const ConstMatrix from = grad_sums[me.team].at(0, slot * plan.padded + me.units.begin);
      gemm_transposed({to, first ? kZero : to, me.units.size(), grad_w.stride}, from, operand,
                      me.ahead);
    };

    chunk.for_each([&](Index i, Index step, Index row) {
      operand.pack_row(i, at_step(p, p.x, p.inputs, step)[row], p.inputs);
    });
    for (int gate = 0; gate < cell.gates; ++gate) add_gate(grad_w_ih, gate, gate);

    chunk.for_each([&](Index i, Index step, Index row) {
      operand.pack_row(i, saved_at(p, cell, step, row)[cell.slots], p.hidden);
    });
    for (int gate = 0; gate < cell.gates; ++gate) {
      add_gate(grad_w_hh, gate, cell.hidden_slots[gate]);
    }
    add_grad_biases(me, chunk, {grad_w_hh[gate_rows], gate_rows}, first);
  }

  // The two biases of a gate share their sum, unless its products have a slot each.
  void add_grad_biases(const Worker& me, const Chunk& chunk, Matrix to, bool first) const {
    for (int slot = 0; slot < cell.slots; ++slot) {
      const ConstMatrix from = grad_sums[me.team].at(0, slot * plan.padded);
      for_each_bundle<8>(me.units,
                         [&](auto bundle, Index unit, Index floats) FASTRNN_INLINE_LAMBDA {
                           using Value = decltype(bundle);
                           Value sum = 0.0f;
                           for (Index i = 0; i < chunk.size(); ++i)
                             sum += Value::load(from[i] + unit);
                           auto add_to = [&](float* bias) FASTRNN_INLINE_LAMBDA {
                             (first ? sum : sum + Value::load(bias, floats)).store(bias, floats);
                           };
                           for (int gate = 0; gate < cell.gates; ++gate) {
                             if (slot == gate) add_to(to[0] + gate * p.hidden + unit);
                             if (slot == cell.hidden_slots[gate])
                               add_to(to[1] + gate * p.hidden + unit);
                           }
                         });
    }
  }
};

}  // namespace
}  // namespace fastrnn::cpu

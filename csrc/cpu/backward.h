// The backward time loop. Only the state's gradient needs a product at every step; the input's
// and the weights' follow once a chunk, while the gates' gradients are still in cache.
#pragma once

#include "cpu/gemm.h"
#include "cpu/plan.h"

namespace fastrnn::cpu {
namespace {

template <class Cell>
class BackwardPass {
  // Longer than forward's, since each chunk reads and writes the whole of the weights' gradient.
  static constexpr Index kChunkPositions = 96;

  // The positions of a block of rows over some steps, numbered step after step.
  struct Chunk {
    Range steps, rows;

    Index size() const { return steps.size() * rows.size(); }
    Index step(Index i) const { return steps.begin + i / rows.size(); }
    Index row(Index i) const { return rows.begin + i % rows.size(); }
  };

 public:
  BackwardPass(const Backward& problem, int threads)
      : p(problem), plan(problem, Cell::kGates, threads, kChunkPositions) {
    expect_first_write(p.grad_x, p.steps * p.rows * p.inputs);
    expect_first_write(p.grad_weights, weight_count);
  }

  void run(int thread) {
    pack_weights(thread);
    plan.wait_for_all();
    const Worker me = plan.worker(p, thread);
    for (Index row = me.rows.begin; row < me.rows.end; row += plan.block_rows) {
      run_block(me, {row, min(row + plan.block_rows, me.rows.end)});
    }
    if (!p.grad_weights || plan.teams == 1) return;
    plan.wait_for_all();
    const Range mine = Range{0, weight_count}.share(thread, plan.threads, kPadding);
    for (int team = 1; team < plan.teams; ++team) {
      add(p.grad_weights + mine.begin, grad_weights_of(team) + mine.begin, mine.size());
    }
  }

  const Backward& p;
  const Plan plan;

 private:
  const Index gate_rows = Cell::kGates * p.hidden;
  const Index weight_count = gate_rows * (p.inputs + p.hidden + 2);
  const PackedScratch w_ih{p.grad_x ? Cell::kGates : 0, p.hidden, p.inputs};
  const PackedScratch w_hh{Cell::kGates, p.hidden, p.hidden};
  const Scratch grad_states{plan.teams, plan.block_rows, plan.padded};
  const Scratch grad_carries{plan.teams, plan.block_rows, plan.padded};
  const Scratch grad_sums{plan.teams, plan.positions, kSlots * plan.padded};
  const Scratch grad_inputs{p.grad_x ? plan.teams : 0, plan.positions, p.inputs + kLanes};
  const PackedScratch operands{plan.threads, plan.positions, max(p.inputs, p.hidden)};
  const Scratch other_grad_weights{p.grad_weights ? plan.teams - 1 : 0, 1, weight_count};

  float* grad_weights_of(int team) const {
    return team ? other_grad_weights[team - 1][0] : p.grad_weights;
  }

  void pack_weights(int thread) const {
    auto pack = [&](const PackedScratch& to, ConstMatrix from) {
      const Range columns = Range{0, from.stride}.share(thread, plan.threads, kPanel);
      for (int gate = 0; gate < Cell::kGates && columns.size(); ++gate) {
        to[gate].from(columns.begin).pack(from.at(gate * p.hidden, columns.begin), columns.size());
      }
    };
    pack(w_hh, {p.w_hh, p.hidden});
    if (p.grad_x) pack(w_ih, {p.w_ih, p.inputs});
  }

  void run_block(const Worker& me, Range block) const {
    const Index rows = block.size();
    const Matrix grad_h = grad_states[me.team], grad_carry = grad_carries[me.team];
    for (Index i = 0; i < rows; ++i) {
      load_state(grad_h[i], p.grad_h_n, p, block.begin + i, me);
      load_state(grad_carry[i], p.grad_c_n, p, block.begin + i, me);
    }

    for (Index end = p.steps; end > 0; end -= plan.chunk_steps) {
      const Chunk chunk{{max(end - plan.chunk_steps, 0), end}, block};
      for (Index step = end - 1; step >= chunk.steps.begin; --step) {
        const Matrix slots = grad_sums[me.team].at((step - chunk.steps.begin) * rows, 0);
        for (Index i = 0; i < rows; ++i) {
          cut_if_closed(me, step + 1, block.begin + i, grad_h[i], grad_carry[i]);
          retreat(me, step, block.begin + i, slots[i], grad_h[i], grad_carry[i]);
        }
        plan.wait_for_team();
        if (step == 0 && !p.grad_h0) break;
        const Matrix mine = grad_h.at(0, me.units.begin);
        for (int gate = 0; gate < Cell::kGates; ++gate) {
          gemm(mine, gate ? mine : kZero, slots.at(0, Cell::hidden_slot(gate) * plan.padded),
               w_hh[gate].from(me.units.begin), rows, me.unit_span);
        }
      }
      if (p.grad_x) write_grad_x(me, chunk);
      if (p.grad_weights) add_grad_weights(me, chunk);
      plan.wait_for_team();  // the next chunk overwrites the gates' gradients
    }

    for (Index i = 0; i < rows; ++i) {
      cut_if_closed(me, 0, block.begin + i, grad_h[i], grad_carry[i]);
      if (Cell::kStates == 1) {
        add(grad_h[i] + me.units.begin, grad_carry[i] + me.units.begin, me.units.size());
      }
      store_state(p.grad_h0, grad_h[i], p, block.begin + i, me);
      store_state(p.grad_c0, grad_carry[i], p, block.begin + i, me);
    }
  }

  void cut_if_closed(const Worker& me, Index boundary, Index row, float* grad_h,
                     float* grad_carry) const {
    if (!is_closed(p, boundary, row)) return;
    zero(grad_h + me.units.begin, me.unit_span);
    zero(grad_carry + me.units.begin, me.unit_span);
  }

  // Takes one row back through its cell.
  FASTRNN_INLINE void retreat(const Worker& me, Index step, Index row, float* row_sums,
                              float* grad_h, float* grad_carry) const {
    const Index padded = plan.padded;
    const Range units = me.units;
    const Matrix saved = saved_at<Cell>(p, plan, step, row);
    if (p.grad_out) {
      const float* grad_out = p.grad_out + position(p, step, row) * p.hidden;
      add(grad_h + units.begin, grad_out + units.begin, units.size());
    }
    for (Index unit = units.begin; unit < units.end; unit += kLanes) {
      Vec slots[kSlots];
      FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) slots[s] = load(saved[s] + unit);
      Vec grad = load(grad_carry + unit);
      Cell::backward(slots, load(saved[kSlots + Cell::kStates - 1] + unit), load(grad_h + unit),
                     grad);
      store(grad_carry + unit, grad);
      FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) store(row_sums + s * padded + unit, slots[s]);
    }
  }

  void write_grad_x(const Worker& me, const Chunk& chunk) const {
    const Range columns = Range{0, p.inputs}.share(me.thread % plan.members, plan.members, kPanel);
    if (!columns.size()) return;
    const Matrix mine = grad_inputs[me.team].at(0, columns.begin);
    for (int gate = 0; gate < Cell::kGates; ++gate) {
      gemm(mine, gate ? mine : kZero, grad_sums[me.team].at(0, gate * plan.padded),
           w_ih[gate].from(columns.begin), chunk.size(), round_up(columns.size(), kLanes));
    }
    for (Index i = 0; i < chunk.size(); ++i) {
      float* to = p.grad_x + position(p, chunk.step(i), chunk.row(i)) * p.inputs;
      copy(to + columns.begin, mine[i], columns.size());
    }
  }

  void add_grad_weights(const Worker& me, const Chunk& chunk) const {
    const Matrix grad_w_ih{grad_weights_of(me.team), p.inputs};
    const Matrix grad_w_hh{grad_w_ih[gate_rows], p.hidden};
    const Matrix grad_biases{grad_w_hh[gate_rows], gate_rows};
    const Panels operand{operands[me.thread].data, chunk.size()};
    const bool first = chunk.rows.begin == me.rows.begin && chunk.steps.end == p.steps;

    auto add_gate = [&](Matrix grad_w, float* grad_b, int gate, int slot) {
      const Index unit = gate * p.hidden + me.units.begin;
      const Matrix to = grad_w.at(unit, 0);
      const ConstMatrix from = grad_sums[me.team].at(0, slot * plan.padded + me.units.begin);
      gemm_transposed(to, first ? kZero : to, from, operand, me.units.size(), grad_w.stride);
      if (first) zero(grad_b + unit, me.units.size());
      add_column_sums(grad_b + unit, from, chunk.size(), me.units.size());
    };

    for (Index i = 0; i < chunk.size(); ++i) {
      operand.pack_row(i, p.x + position(p, chunk.step(i), chunk.row(i)) * p.inputs, p.inputs);
    }
    for (int gate = 0; gate < Cell::kGates; ++gate) add_gate(grad_w_ih, grad_biases[0], gate, gate);

    for (Index i = 0; i < chunk.size(); ++i) {
      operand.pack_row(i, saved_at<Cell>(p, plan, chunk.step(i), chunk.row(i))[kSlots], p.hidden);
    }
    for (int gate = 0; gate < Cell::kGates; ++gate) {
      add_gate(grad_w_hh, grad_biases[1], gate, Cell::hidden_slot(gate));
    }
  }

  // `from` is padded to whole vectors; `to` is not.
  static void add_column_sums(float* to, ConstMatrix from, Index rows, Index columns) {
    for (Index column = 0; column < columns; column += kLanes) {
      Vec sum{};
      for (Index row = 0; row < rows; ++row) sum += load(from[row] + column);
      for (Index i = 0; i < min(kLanes, columns - column); ++i) to[column + i] += sum[i];
    }
  }
};

}  // namespace
}  // namespace fastrnn::cpu

// The backward time loop. Only the state's gradient needs a product at every step; the input's
// and the weights' follow once a chunk, while the gates' gradients are still in cache.
#pragma once

#include "cpu/gemm.h"
#include "cpu/plan.h"

namespace fastrnn::cpu {
namespace {

template <template <class> class Cell>
class BackwardPass {
  using Kind = Cell<Math<Bundle<1>>>;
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
      : p(problem), plan(problem, Kind::kGates, threads, kChunkPositions) {
    expect_first_write(p.grad_x, p.steps * p.rows * p.inputs);
    expect_first_write(p.grad_weights, weight_count);
  }

  void run(int thread) {
    pack_weights(thread);
    plan.wait_for_other_teams();
    Worker me = plan.worker(p, thread);
    for (Index row = me.rows.begin; row < me.rows.end; row += plan.block_rows) {
      run_block(me, plan.block(me, row));
    }
    if (!p.grad_weights || plan.teams == 1) return;
    plan.wait_for_other_teams();
    const Range mine = Range{0, weight_count}.share(thread, plan.threads, kCacheLine);
    for (int team = 1; team < plan.teams; ++team) {
      add(p.grad_weights + mine.begin, grad_weights_of(team) + mine.begin, mine.size());
    }
  }

  const Backward& p;
  const Plan plan;

 private:
  const Index gate_rows = Kind::kGates * p.hidden;
  const Index weight_count = gate_rows * (p.inputs + p.hidden + 2);
  const PackedScratch w_ih{p.grad_x ? Kind::kGates : 0, p.hidden, p.inputs};
  const PackedScratch w_hh{Kind::kGates, p.hidden, p.hidden};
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
      for (int gate = 0; gate < Kind::kGates && columns.size(); ++gate) {
        to[gate].from(columns.begin).pack(from.at(gate * p.hidden, columns.begin), columns.size());
      }
    };
    pack(w_hh, {p.w_hh, p.hidden});
    if (p.grad_x) pack(w_ih, {p.w_ih, p.inputs});
  }

  void run_block(Worker& me, Range block) const {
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
        look_ahead(me, block, step);
        plan.wait_for_team();
        if (step == 0 && !p.grad_h0) break;
        const Matrix mine = grad_h.at(0, me.units.begin);
        for (int gate = 0; gate < Kind::kGates; ++gate) {
          gemm(mine, gate ? mine : kZero, slots.at(0, Kind::hidden_slot(gate) * plan.padded),
               w_hh[gate].from(me.units.begin), rows, me.unit_span, me.ahead);
        }
      }
      if (p.grad_x) write_grad_x(me, chunk);
      if (p.grad_weights) add_grad_weights(me, chunk);
      plan.wait_for_team();  // the next chunk overwrites the gates' gradients
    }

    for (Index i = 0; i < rows; ++i) {
      cut_if_closed(me, 0, block.begin + i, grad_h[i], grad_carry[i]);
      if (Kind::kStates == 1) {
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
    if (step) return expect_step<Kind>(p, p.grad_out, step - 1, block, me);
    expect_step<Kind>(p, p.grad_out, p.steps - 1, plan.block(me, block.end), me);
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
    const Index padded = plan.padded, hidden = p.hidden;
    const Matrix saved = saved_at<Kind>(p, step, row);
    const float* const grad_out = at_step(p, p.grad_out, hidden, step)[row];
    for_each_bundle(me.units, [&](auto bundle, Index unit) FASTRNN_INLINE_LAMBDA {
      using Value = decltype(bundle);
      const Index left = hidden - unit;
      Value slots[kSlots];
      FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) slots[s] = Value::load(saved[s] + unit, left);
      const Value carry = Value::load(saved[kSlots + Kind::kStates - 1] + unit, left);
      Value grad = Value::load(grad_h + unit), carried = Value::load(grad_carry + unit);
      if (grad_out) grad += Value::load(grad_out + unit, left);
      Cell<Math<Value>>::backward(slots, carry, grad, carried);
      carried.store(grad_carry + unit);
      FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) slots[s].store(row_sums + s * padded + unit);
    });
  }

  void write_grad_x(Worker& me, const Chunk& chunk) const {
    const Range columns = Range{0, p.inputs}.share(me.thread % plan.members, plan.members, kPanel);
    if (!columns.size()) return;
    const Matrix mine = grad_inputs[me.team].at(0, columns.begin);
    for (int gate = 0; gate < Kind::kGates; ++gate) {
      gemm(mine, gate ? mine : kZero, grad_sums[me.team].at(0, gate * plan.padded),
           w_ih[gate].from(columns.begin), chunk.size(), round_up(columns.size(), kLanes),
           me.ahead);
    }
    for (Index i = 0; i < chunk.size(); ++i) {
      float* to = at_step(p, p.grad_x, p.inputs, chunk.step(i))[chunk.row(i)];
      copy(to + columns.begin, mine[i], columns.size());
    }
  }

  void add_grad_weights(Worker& me, const Chunk& chunk) const {
    const Matrix grad_w_ih{grad_weights_of(me.team), p.inputs};
    const Matrix grad_w_hh{grad_w_ih[gate_rows], p.hidden};
    const Panels operand{operands[me.thread].data, chunk.size()};
    const bool first = chunk.rows.begin == me.rows.begin && chunk.steps.end == p.steps;

    auto add_gate = [&](Matrix grad_w, int gate, int slot) {
      const Matrix to = grad_w.at(gate * p.hidden + me.units.begin, 0);
      const ConstMatrix from = grad_sums[me.team].at(0, slot * plan.padded + me.units.begin);
      gemm_transposed(to, first ? kZero : to, from, operand, me.units.size(), grad_w.stride,
                      me.ahead);
    };

    for (Index i = 0; i < chunk.size(); ++i) {
      operand.pack_row(i, at_step(p, p.x, p.inputs, chunk.step(i))[chunk.row(i)], p.inputs);
    }
    for (int gate = 0; gate < Kind::kGates; ++gate) add_gate(grad_w_ih, gate, gate);

    for (Index i = 0; i < chunk.size(); ++i) {
      operand.pack_row(i, saved_at<Kind>(p, chunk.step(i), chunk.row(i))[kSlots], p.hidden);
    }
    for (int gate = 0; gate < Kind::kGates; ++gate) {
      add_gate(grad_w_hh, gate, Kind::hidden_slot(gate));
    }
    add_grad_biases(me, chunk, {grad_w_hh[gate_rows], gate_rows}, first);
  }

  // An LSTM's two biases share every sum, and a GRU's share two.
  void add_grad_biases(const Worker& me, const Chunk& chunk, Matrix to, bool first) const {
    for (int slot = 0; slot < kSlots; ++slot) {
      const ConstMatrix from = grad_sums[me.team].at(0, slot * plan.padded);
      for_each_bundle(me.units, [&](auto bundle, Index unit) FASTRNN_INLINE_LAMBDA {
        using Value = decltype(bundle);
        Value sum = 0.0f;
        for (Index i = 0; i < chunk.size(); ++i) sum += Value::load(from[i] + unit);
        auto add_to = [&](float* bias) FASTRNN_INLINE_LAMBDA {
          (first ? sum : sum + Value::load(bias, p.hidden - unit)).store(bias, p.hidden - unit);
        };
        for (int gate = 0; gate < Kind::kGates; ++gate) {
          if (slot == gate) add_to(to[0] + gate * p.hidden + unit);
          if (slot == Kind::hidden_slot(gate)) add_to(to[1] + gate * p.hidden + unit);
        }
      });
    }
  }
};

}  // namespace
}  // namespace fastrnn::cpu

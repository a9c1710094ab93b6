// How a layer's work is cut up and shared among threads.
//
// Rows are independent, so a team of threads takes a block of rows through every step, a chunk of
// steps at a time; what a chunk needs stays in cache. A position is one row at one step.
//
//   small weights, many rows:  each thread is a team of its own, and none waits for another
//   large weights or few rows: one team; each member owns a slice of the hidden units, keeps that
//                              slice of the weights in its own cache, and waits once a step
//
// The plan depends on the sizes and the number of threads alone, so results repeat bit for bit.
#pragma once

#include "cpu/cell_record.h"
#include "cpu/lookahead.h"
#include "cpu/panels.h"
#include "cpu/runtime.h"
#include "cpu/scratch.h"

namespace fastrnn::cpu {
namespace {

// Multiply-adds that pay for waking a thread, and for a wait at the end of a step.
constexpr Index kWorkPerThread = 1 << 20, kWorkPerWait = 1 << 15;
// This many weights stay in the second level of a small cache.
constexpr Index kCachedWeights = 1 << 17;
// Above this many, a copy of their gradient for each thread costs more than waiting.
constexpr Index kLargeWeights = 1 << 19;
// Above this many, they come from main memory, which is worth longer chunks.
constexpr Index kHugeWeights = 1 << 21;

struct Worker {
  int thread, team;
  Range rows;       // the team's
  Range units;      // this thread's
  Index unit_span;  // `units`, in whole vectors
  Lookahead ahead;
};

struct Plan {
  int threads, teams, members;
  Index weights;      // in both matrices
  Index padded;       // H in whole cache lines
  Index block_rows;   // at most
  Index chunk_steps;  // at most
  Index positions;    // in a chunk, at most

  Plan(const Layer& layer, int gates, int available, Index chunk_positions) {
    weights = gates * layer.hidden * (layer.inputs + layer.hidden);
    if (weights > kHugeWeights) chunk_positions *= 2;
    // Fewer rows than half a tile take about as long: the time goes into reading the weights.
    const double work = 1.0 * weights * max(layer.rows, kTileRows / 2) * layer.steps;
    const Index useful =
        work > 1.0 * available * kWorkPerThread ? available : work / kWorkPerThread;
    const Index by_rows = min(useful, ceil_div(layer.rows, kTileRows));
    const Index by_units = min(min(useful, ceil_div(layer.hidden, kPanel)),
                               weights * min(layer.rows, chunk_positions) / kWorkPerWait);
    // A single step waits for nobody, and one block of rows does not repay reading all the weights.
    const bool brief = layer.steps == 1 && layer.rows <= chunk_positions;
    const bool split_units = by_units + brief > by_rows || weights > kLargeWeights;
    teams = split_units ? 1 : max(by_rows, 1);
    members = split_units ? max(by_units, 1) : 1;
    threads = teams * members;
    padded = round_up(layer.hidden, kCacheLine);
    const Index team_rows = ceil_div(layer.rows, teams);
    block_rows = ceil_div(team_rows, ceil_div(team_rows, chunk_positions));
    chunk_steps = min(chunk_positions / block_rows, layer.steps);
    positions = block_rows * chunk_steps;
  }

  Worker worker(const Layer& layer, int thread) const {
    const int team = thread / members;
    const Range units = Range{0, layer.hidden}.share(thread % members, members, kPanel);
    return {thread,
            team,
            Range{0, layer.rows}.share(team, teams),
            units,
            round_up(units.size(), kLanes),
            Lookahead(weights > members * kCachedWeights)};
  }

  // The team's block of rows that starts at `row`. Past the last, it is empty.
  Range block(const Worker& me, Index row) const {
    return {row, min(row + block_rows, me.rows.end)};
  }

  void wait_for_team() const {
    if (members > 1) barrier();
  }

  // Members of a lone team pack just the weights that they will read, and need not wait for them.
  void wait_for_other_teams() const {
    if (teams > 1) barrier();
  }
};

// The two products that feed a cell.
enum Side { kInput, kHidden };

inline Index width(const Layer& layer, Side side) {
  return side == kInput ? layer.inputs : layer.hidden;
}

// One gate's weights on one side: [H, width].
inline ConstMatrix weights(const Layer& layer, Side side, int gate) {
  const ConstMatrix all{side == kInput ? layer.w_ih : layer.w_hh, width(layer, side)};
  return all.at(gate * layer.hidden, 0);
}

// One step's rows of an array that follows `batch_first`. A null array stays null.
template <class Float>
View<Float> at_step(const Layer& layer, Float* array, Index width, Index step) {
  if (!array) return {};
  if (layer.batch_first) return {array + step * width, layer.steps * width};
  return {array + step * layer.rows * width, width};
}

inline bool is_closed(const Forward& layer, Index boundary, Index row) {
  auto holds = [&](const std::uint8_t* mask, Index step) {
    return mask && 0 <= step && step < layer.steps && *at_step(layer, mask, 1, step)[row];
  };
  return holds(layer.done, boundary - 1) || holds(layer.reset, boundary);
}

inline bool is_closed(const Backward& layer, Index boundary, Index row) {
  return layer.closed[boundary * layer.rows + row];
}

// Calls `use(i)` for each i-th of `rows` whose boundary is closed.
template <class Problem, class Use>
FASTRNN_INLINE void for_each_closed(const Problem& layer, Index boundary, Range rows,
                                    const Use& use) {
  for (Index i = 0; i < rows.size(); ++i) {
    if (is_closed(layer, boundary, rows.begin + i)) use(i);
  }
}

// Zeroes a thread's units of both parts of a row's state.
inline void clear(const Worker& me, float* h, float* carry) {
  zero(h + me.units.begin, me.unit_span);
  zero(carry + me.units.begin, me.unit_span);
}

// What forward keeps of a position.
inline Matrix saved_at(const Layer& layer, const CellRecord& cell, Index step, Index row) {
  const Index floats = cell.saved_rows() * layer.hidden;
  return {layer.saved + (step * layer.rows + row) * floats, layer.hidden};
}

// Queues a thread's part of what is saved of a step, and of `outputs`, which is [T, B, H].
inline void expect_step(const Layer& layer, const CellRecord& cell, const float* outputs,
                        Index step, Range rows, Worker& me) {
  if (layer.saved) {
    const Range parts{0, rows.size() * cell.saved_rows()};
    me.ahead.add(saved_at(layer, cell, step, rows.begin), parts, me.units);
  }
  me.ahead.add(at_step(layer, outputs, layer.hidden, step), rows, me.units);
}

// Fills a thread's units of a padded row from `state[row]`, or with zeros if `state` is null.
inline void load_state(float* to, const float* state, const Layer& layer, Index row,
                       const Worker& me) {
  zero(to + me.units.begin, me.unit_span);
  if (state)
    copy(to + me.units.begin, state + row * layer.hidden + me.units.begin, me.units.size());
}

inline void store_state(float* state, const float* from, const Layer& layer, Index row,
                        const Worker& me) {
  if (state) {
    copy(state + row * layer.hidden + me.units.begin, from + me.units.begin, me.units.size());
  }
}

}  // namespace
}  // namespace fastrnn::cpu

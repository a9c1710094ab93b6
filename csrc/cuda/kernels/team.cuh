// A team of blocks that holds a layer's weights in its registers: its shape, and its meetings.
//
// A team has a range of rows, and takes them a tile of `kRows` at a time. Each of its blocks, a
// member, has `kUnits` hidden units, and so `kLines` lines of the weights. Teams share nothing.
// `fastrnn/_kernels/cuda/teams.py` chooses these sizes.
#pragma once

#include "cuda/kernels/units.cuh"

namespace fastrnn::cuda::team {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kLines = FASTRNN_LINES, kRows = FASTRNN_ROWS;
constexpr int kLinesPerUnit = kSlots == 3 ? 4 : kSlots, kUnits = kLines / kLinesPerUnit;

struct Member {
  int team, index, first_unit, first_row, rows;

  FASTRNN_INLINE Member(const Layer& p, int all_rows)
      : team(blockIdx.x / p.team_size),
        index(blockIdx.x % p.team_size),
        first_unit(index * kUnits),
        first_row(team * p.team_rows),
        rows(all_rows - first_row < p.team_rows ? all_rows - first_row : p.team_rows) {}

  // The unit of this thread's cells.
  FASTRNN_INLINE int unit() const { return first_unit + thread() % kUnits; }
};

// Once a step, each member waits until the others have written what it will read.
//
// A team's counter is zeroed before each pass, in that pass's own scratch memory, and then only
// grows. So graph replays and calls on other streams share no state, and the steps may be split
// among launches in any way. Only a cooperative launch may wait, since only it has all members
// running. They read what the others wrote with `load_fresh_if`.
class Meetings {
 public:
  FASTRNN_INLINE Meetings(const Layer& p, Word* counters, Member member)
      : p_(p), counters_(counters), team_(member.team) {}

  // Must follow a barrier, through which one thread releases the whole block's stores.
  FASTRNN_INLINE void arrive() const {
    if (thread() == 0 && counters_) add_one_and_release(counter());
  }

  // Waits until every member has arrived `count` times in this pass. The last warp polls, since the
  // first is still busy with its release.
  FASTRNN_INLINE void wait(Word count) const {
    if (thread() == kThreads - kWarp) {
      // The difference stays right when the counter wraps.
      for (int polls = 0; int(load_and_acquire(counter()) - count * p_.team_size) < 0; ++polls) {
        if (polls == kMostPolls) fail("fastrnn: a block of a team waited in vain for the others");
      }
    }
    __syncthreads();  // every thread reads what the poll has acquired
  }

 private:
  // About a minute. Unlike a clock, polls stand still while another process has the card.
  static constexpr int kMostPolls = 1 << 27;

  FASTRNN_INLINE Word* counter() const { return counters_ + team_ * kCounterStride; }

  const Layer& p_;
  Word* counters_;
  int team_;
};

}  // namespace fastrnn::cuda::team

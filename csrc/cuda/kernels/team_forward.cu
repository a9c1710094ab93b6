// A team's forward pass over the steps from `first` up to `last`.
//
// A member needs every unit's h of the step before, which it reads from the output. So a single
// step needs no meeting and no other launch. If w_ih fits the registers beside w_hh, its product is
// made while the team gathers. If not, the first launch begins with that product for all steps.
#include "cuda/kernels/product.cuh"

namespace fastrnn::cuda::team {

constexpr bool kHoldsBoth = FASTRNN_HOLDS_BOTH;
using StateProduct = Product<FASTRNN_HIDDEN_SLABS, FASTRNN_ALIGNED_HIDDEN>;

struct Shared {
  static constexpr int kStateTile = kHoldsBoth ? InputProduct::kTilePieces : 0;
  static constexpr int kEnd = kStateTile + StateProduct::kTilePieces;
  Piece tiles[kEnd > InputProduct::kTilePieces ? kEnd : InputProduct::kTilePieces];
  Parts parts;
  Slots biases[kUnits];
};

// The boundaries on both sides of a tile's step, read from the masks with a lane for each row.
class Boundaries {
 public:
  static constexpr int kAfter = kWarp / 2;  // the bit of the first row's boundary after the step

  FASTRNN_INLINE Boundaries(const Forward& p, int step, int first_row) {
    const int boundary = step + lane() / kAfter, row = first_row + lane() % kAfter;
    const bool inside = (row < p.rows) & (step < p.steps);
    load_if(inside & (p.done != nullptr) & (boundary > 0), done_,
            p.done + position(p, boundary - 1, row));
    load_if(inside & (p.reset != nullptr) & (boundary < p.steps), reset_,
            p.reset + position(p, boundary, row));
  }

  // The whole warp must ask.
  FASTRNN_INLINE Word closed() const { return ballot(done_ | reset_); }

 private:
  Word done_ = 0, reset_ = 0;
};

// A thread's cells in one tile. Their loads start before the products, and `finish` follows those.
class Cells {
 public:
  FASTRNN_INLINE Cells(const Forward& p, int step, int first_row, int unit)
      : p_(p), step_(step), first_row_(first_row), unit_(has_cells() ? unit : p.hidden) {
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
      const Place at = place(i);
      if (!kHoldsBoth) fetch_projected(p, at.at(step), slots_[i]);
      if (!kCarries) continue;
      const Stored* initial = kHasC ? p.c0 : p.h0;
      if constexpr (sizeof(Stored) == sizeof(float)) {
        const void* carries = step ? static_cast<const void*>(p.carries) : initial;
        load_if(at.inside(), carries_[i], at.in(static_cast<const float*>(carries)));
      } else {
        load_if(at.inside() & (step == 0), initial_[i], at.in(initial));
        load_if(at.inside() & (step > 0), carries_[i], at.in(p.carries));
      }
    }
  }

  FASTRNN_INLINE void finish(const Shared& shared, Word closed) {
    State states[kCells];
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
      const Word own = closed >> cell_row(i);
      const float carry =
          sizeof(Stored) == sizeof(float) || step_ ? carries_[i] : float(initial_[i]);
      if (kHoldsBoth) slots_[i] = shared.biases[thread() % kUnits];
      shared.parts.add_to(slots_[i], i);
      states[i] = cell_forward(slots_[i], own & 1 ? 0.0f : carry);
      store_output(p_, place(i).at(step_), states[i].h);
      states[i] = states[i].cross(own >> Boundaries::kAfter & 1);
    }
    leave_step(p_, step_, slots_, states, [&](int i) { return place(i); });
  }

 private:
  FASTRNN_INLINE Place place(int i) const { return {p_, first_row_ + cell_row(i), unit_}; }

  const Forward& p_;
  int step_, first_row_, unit_;
  Slots slots_[kCells] = {};
  float carries_[kCells] = {};
  Stored initial_[kCells] = {};
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    team_forward(const Forward p, const int first, const int last) {
  Shared& shared = shared_memory<Shared>();
  const Member member(p, p.rows);
  const int end_row = member.first_row + member.rows;
  if (!kHoldsBoth && first == 0) {
    project_inputs(p, member, shared.tiles, shared.parts, p.steps * member.rows, [&](unsigned i) {
      return position(p, i / member.rows, member.first_row + i % member.rows);
    });
  }

  InputProduct x(shared.tiles, p.inputs);
  StateProduct h(shared.tiles + Shared::kStateTile, p.hidden);
  auto fetch_x = [&](int step, int first_row) {
    const int row = first_row + x.row();
    if (kHoldsBoth) x.fetch((row < p.rows) & (step < last), p.x, position(p, step, row));
  };
  auto fetch_h = [&](int step, int first_row) {
    const int row = first_row + h.row();
    h.fetch(row < p.rows, step ? p.out : p.h0, step ? position(p, step - 1, row) : row);
  };

  fetch_x(first, member.first_row);
  const Boundaries at_first(p, first, member.first_row);
  const Slots biases = kHoldsBoth ? summed_biases(p, member.unit()) : Slots{};
  if (kHoldsBoth) x.load_weights(p, member, p.w_ih), x.put();
  h.load_weights(p, member, p.w_hh);
  if (kHoldsBoth && thread() < kUnits) shared.biases[thread()] = biases;
  Word closed = at_first.closed();

  const Meetings meetings(p, p.counters, member);
  FASTRNN_KEEP_LOOP for (int step = first, row = member.first_row; step < last;) {
    const bool opens_step = row == member.first_row, ends_step = row + kRows >= end_row;
    const int next_step = step + ends_step, next_row = ends_step ? member.first_row : row + kRows;
    __syncthreads();  // the tiles are whole, and the last one's cells have finished
    if (opens_step && step > 0) meetings.arrive();
    fetch_x(next_step, next_row);
    const Boundaries at_next(p, next_step, next_row);
    Cells cells(p, step, row, member.unit());

    Sums sums;
    if (kHoldsBoth) x.add_to(sums);
    shared.parts.after_inputs(sums);
    if (opens_step) {
      if (step > first) meetings.wait(step);
      fetch_h(step, row);
      h.put(closed >> h.row() & 1);
      __syncthreads();  // the tile of h is whole
    }
    if (!ends_step) fetch_h(step, next_row);
    h.add_to(sums);
    shared.parts.after_state(sums);
    __syncthreads();  // the parts are whole, and the tiles have been read

    const Word next_closed = at_next.closed();
    if (kHoldsBoth) x.put();
    if (!ends_step) h.put(next_closed >> h.row() & 1);
    if (has_cells()) cells.finish(shared, closed);
    step = next_step, row = next_row, closed = next_closed;
  }
}

}  // namespace fastrnn::cuda::team

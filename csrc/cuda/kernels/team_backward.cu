// A team's backward pass over the boundaries from `first` down to, but not including, `last`.
//
// A member goes back over a boundary and through the step before it. It multiplies the gradients of
// its own gates by its own lines of w_hh, which gives a partial gradient of every unit's h. After
// the meeting, each member adds up the partials of its units in a fixed order. That moves half the
// bytes of handing every gate's gradient to every member.
#include "cuda/kernels/weights.cuh"

namespace fastrnn::cuda::team {

// H, padded to whole members and to a multiple of `kPadding`.
constexpr int kHidden = FASTRNN_HIDDEN, kPadding = kUnits > 64 ? kUnits : 64;
constexpr int kMostMembers = kHidden / kUnits, kRowOfPartials = kMostMembers * kHidden;

// A place in `Backward::partials`. A member writes a step's while others read the step after it.
FASTRNN_INLINE float* partials(const Backward& p, int step, int row, int member, int unit) {
  const unsigned index = ((step & 1) * p.rows + row) * kRowOfPartials + member * kHidden + unit;
  return opaque(p.partials + index);
}

// The product with w_hh. Its depth is the member's lines, gate by gate, and the warps share out the
// units of h.
class GradientProduct {
 public:
  static constexpr int kSlabs = ceil_div(kGates * kUnits, kPerSlab), kStride = tile_stride(kSlabs);
  using Tile = Piece[kRows * kStride];

  FASTRNN_INLINE GradientProduct(const Backward& p, Member member, bool wanted) {
    FASTRNN_UNROLL for (int group = 0; group < kGroups; ++group) {
      const int column = first_column(group) + lane_g() * 4;
      weights_[group].load<FASTRNN_ALIGNED_HIDDEN>([&](int slab, Piece(&lines)[4]) {
        const int k = slab * kPerSlab + lane_t() * kPerPiece;
        const int gate = k / kUnits, unit = member.first_unit + k % kUnits;
        FASTRNN_UNROLL for (int e = 0; e < kPerPiece; ++e) {
          const Stored* line = p.w_hh + ((gate * p.hidden + unit + e) * p.hidden + column);
          const bool inside = wanted & (gate < kGates) & (unit + e < p.hidden);
          const auto [four] = load_four(line, inside ? p.hidden - column : 0);
          FASTRNN_UNROLL for (int j = 0; j < 4; ++j) insert(lines[j], e, rounded(four[j]));
        }
      });
    }
  }

  static FASTRNN_INLINE void put(Tile& tile, int row, const Slots& grads) {
    Stored* own = reinterpret_cast<Stored*>(tile + row * kStride) + thread() % kUnits;
    FASTRNN_UNROLL for (int gate = 0; gate < kSlabs * kPerSlab / kUnits; ++gate) {
      own[gate * kUnits] =
          rounded(Stored(gate < kGates ? grads.values[Cell::hidden_slot(gate)] : 0));
    }
  }

  FASTRNN_INLINE void store_partials(const Backward& p, Member member, const Tile& tile, int step,
                                     int first_row) const {
    const int own_row = first_row + Sums::row(0);
    float* own = partials(p, step, own_row, member.index, first_column(0) + lane_g() * 4);
    FASTRNN_UNROLL for (int group = 0; group < kGroups; ++group) {
      if ((group + 1) * kGroupColumns > kHidden && first_column(group) >= kHidden) break;
      Sums sums;
      weights_[group].multiply(sums, tile, kStride);
      FASTRNN_UNROLL for (int i = 0; i < Sums::kCount; ++i) {
        float* to = own + Sums::offset(i) * kRowOfPartials + group * kGroupColumns;
        store_if(own_row + Sums::offset(i) < p.rows, reinterpret_cast<Floats<4>*>(to),
                 sums.of_row(i));
      }
    }
  }

 private:
  static constexpr int kGroupColumns = kWarps * kWarpLines;
  static constexpr int kGroups = ceil_div(kHidden, kGroupColumns);

  static FASTRNN_INLINE int first_column(int group) {
    return group * kGroupColumns + warp() * kWarpLines;
  }

  // The first `count` of four neighbours, and then zeros.
  static FASTRNN_INLINE Vector<Stored, 4> load_four(const Stored* from, int count) {
    Vector<Stored, 4> four{};
    if (!FASTRNN_ALIGNED_HIDDEN) {
      FASTRNN_UNROLL for (int j = 0; j < 4; ++j) load_if(j < count, four.values[j], from + j);
    } else if (count > 0) {
      four = *reinterpret_cast<const Vector<Stored, 4>*>(from);
    }
    return four;
  }

  Weights<kSlabs> weights_[kGroups];
};

// A thread's cells, all of one unit. In a tile with fewer cells than threads, `kWays` lanes share
// the sum of a cell's partials, and the first of them has the cell.
class Cells {
 public:
  static constexpr int kWays = ceil_div(kThreads, kRows* kUnits);
  static constexpr int kStride = kThreads / kWays / kUnits, kCount = kRows / kStride;

  // The biases' gradients go on from where the last launch left them.
  FASTRNN_INLINE Cells(const Backward& p, Member member, int boundary) : p_(p), member_(member) {
    load_if(has_cells() & (boundary < p.steps), totals_, own_totals());
  }

  FASTRNN_INLINE void store_totals() const { store_if(has_cells(), own_totals(), totals_); }

  // Starts to load what no other member writes.
  FASTRNN_INLINE void fetch_own(int boundary, int first_row) {
    FASTRNN_UNROLL for (int i = 0; i < kCount; ++i) {
      const Place at = place(first_row, i);
      const bool is_last = boundary == p_.steps;
      grads_[i] = is_last ? at.get(p_.grad_h_n, p_.grad_c_n) : State{};
      if (kCarries) load_if(at.inside() & !is_last, grads_[i].carry, at.in(p_.carries));
      closed_[i] = 0, saved_[i] = {};
      load_if(at.inside(), closed_[i], p_.closed + at.row + Index{boundary} * p_.rows);
      Element before = at.at(boundary - 1);
      before.inside &= boundary > 0;
      saved_[i].fetch(p_, before);
    }
  }

  FASTRNN_INLINE void fetch_partials(int boundary, int first_row) {
    const float* own = partials(p_, boundary, first_row + row(0), way(), member_.unit());
    const bool any = (member_.unit() < p_.hidden) & (boundary < p_.steps);
    FASTRNN_UNROLL for (int i = 0; i < kCount * kPartials; ++i) {
      const int cell = i / kPartials, first = i % kPartials * kWays;
      const bool exists =
          (first + kWays) * kUnits <= kHidden - kPadding || first + way() < p_.team_size;
      float& partial = partials_[cell][i % kPartials] = 0.0f;
      load_fresh_if(any & exists & (first_row + row(cell) < p_.rows), partial,
                    own + cell * kStride * kRowOfPartials + first * kHidden);
    }
  }

  // Goes back over the boundary and through the step before it, whose gradients fill `tile`.
  FASTRNN_INLINE void go_back(int boundary, int first_row, GradientProduct::Tile& tile) {
    FASTRNN_UNROLL for (int i = 0; i < kCount; ++i) {
      float sum = partials_[i][0];
      FASTRNN_UNROLL for (int j = 1; j < kPartials; ++j) sum += partials_[i][j];
      FASTRNN_UNROLL for (int bit = 1; bit < kWays; bit *= 2) sum += exchange(sum, bit * kUnits);
      grads_[i].h += sum;
      grads_[i] = grads_[i].cross(closed_[i]);
    }
    auto places = [&](int i) { return place(first_row, i); };
    go_through_step(p_, boundary, saved_, grads_, totals_, places, [&](int i, const Slots& grads) {
      if (way() == 0) GradientProduct::put(tile, row(i), grads);
    });
  }

 private:
  static constexpr int kPartials = ceil_div(kMostMembers, kWays);

  static FASTRNN_INLINE int way() { return thread() / kUnits % kWays; }
  static FASTRNN_INLINE int row(int i) { return thread() / (kUnits * kWays) + i * kStride; }

  FASTRNN_INLINE int unit() const { return way() ? p_.hidden : member_.unit(); }
  FASTRNN_INLINE bool has_cells() const { return unit() < p_.hidden; }
  FASTRNN_INLINE Place place(int first_row, int i) const {
    return {p_, first_row + row(i), unit()};
  }

  FASTRNN_INLINE Slots* own_totals() const {
    return bias_partial(p_, member_.team * kStride + row(0), place(0, 0));
  }

  const Backward& p_;
  Member member_;
  Slots totals_{};
  State grads_[kCount];
  Saved saved_[kCount];
  Word closed_[kCount];
  float partials_[kCount][kPartials];
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    team_backward(const Backward p, const int first, const int last) {
  auto& tiles = shared_memory<GradientProduct::Tile[2]>();  // in turn, for one barrier a tile
  const Member member(p, p.rows);
  const int end_row = member.first_row + member.rows;
  // The first step's product serves only the gradient of the initial state.
  const int lowest_product = p.grad_h0 ? 1 : 2;
  const GradientProduct product(p, member, first >= lowest_product);
  const Meetings meetings(p, p.counters, member);
  Cells cells(p, member, first);

  FASTRNN_KEEP_LOOP for (int boundary = first, turn = 0; boundary > last; --boundary) {
    __syncthreads();  // every warp has stored its partials
    if (boundary < p.steps) meetings.arrive();
    cells.fetch_own(boundary, member.first_row);
    if (boundary < first) meetings.wait(p.steps - boundary);
    cells.fetch_partials(boundary, member.first_row);
    FASTRNN_KEEP_LOOP for (int row = member.first_row; row < end_row; row += kRows, turn ^= 1) {
      cells.go_back(boundary, row, tiles[turn]);
      if (row + kRows < end_row) {
        cells.fetch_own(boundary, row + kRows);
        cells.fetch_partials(boundary, row + kRows);
      }
      __syncthreads();  // the tile is whole
      if (boundary < lowest_product) continue;
      product.store_partials(p, member, tiles[turn], boundary - 1, row);
    }
  }
  cells.store_totals();
}

}  // namespace fastrnn::cuda::team

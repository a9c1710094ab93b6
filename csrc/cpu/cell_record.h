// A cell's constants as plain values. With them a pass is compiled once for all cells, but for its
// loop over the cell's arithmetic.
#pragma once

#include "cells.h"
#include "cpu/bundle.h"

namespace fastrnn::cpu {
namespace {

struct CellRecord {
  const char* name;
  int gates, slots, states;
  int hidden_slots[kMostGates];  // by gate

  template <template <class> class Cell>
  static constexpr CellRecord of() {
    using Constants = Cell<Math<Bundle<1>>>;
    CellRecord record{
        Constants::kName, Constants::kGates, Constants::kSlots, Constants::kStates, {}};
    for (int gate = 0; gate < record.gates; ++gate) {
      record.hidden_slots[gate] = Constants::hidden_slot(gate);
    }
    return record;
  }

  // Forward keeps so many rows of H for each position: the slots, then the states that entered.
  constexpr int saved_rows() const { return slots + states; }
};

}  // namespace
}  // namespace fastrnn::cpu

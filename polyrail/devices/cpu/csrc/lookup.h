// Rows of a packed weight, for an embedding that is tied to the head.
#pragma once

#include "matrix.h"
#include "team.h"

namespace polyrail {

// Each kind of weight has an `unpack_row` beside its layout.
template <class Layout, class Stored>
struct Lookup {
  Layout layout;
  const Stored* packed;
  const int32_t* ids;
  Matrix<float> out;

  void operator()(Team& team) const {
    team.for_each_row(out.rows, [&](int64_t row) {
      if (team.in_range(ids[row], layout.out_features, "an id is outside the table"))
        unpack_row(layout, packed, ids[row], out[row]);
    });
  }
};

}  // namespace polyrail

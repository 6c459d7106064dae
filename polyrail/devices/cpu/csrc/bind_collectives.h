// The Python bindings for the collectives.
#pragma once

#include "boundary.h"
#include "collectives.h"

namespace polyrail {

inline int64_t board_bytes(int64_t ranks) { return ranks * sizeof(Board::Desk); }

// The caller keeps ownership of the pipes in `lifelines` and of `memory`, which must start as
// zeros.
inline void make_board(Board* board, Tensor memory, int rank, const std::vector<int>& lifelines) {
  require(rank >= 0 && rank < std::ssize(lifelines), "rank", "has no lifeline");
  auto* bytes = array<uint8_t>("memory", memory, board_bytes(lifelines.size()));
  require(reinterpret_cast<uintptr_t>(bytes) % alignof(Board::Desk) == 0, "memory",
          "is not aligned");
  new (board) Board(bytes, rank, lifelines);
}

inline Call all_reduce(Board& board, Tensor x, Tensor out) {
  auto input = matrix("x", x);
  return AllReduce{board, input, matrix("out", out, input.rows, input.columns)};
}

inline Call all_gather(Board& board, const std::vector<int64_t>& widths, Tensor x, Tensor out) {
  require(std::ssize(widths) == board.size && *std::min_element(widths.begin(), widths.end()) > 0,
          "widths", "must have a positive value a rank");
  auto input = matrix("x", x, kAny, widths[board.rank]);
  int64_t width = std::accumulate(widths.begin(), widths.end(), int64_t{0});
  return AllGather{board, widths, input, matrix("out", out, input.rows, width)};
}

inline Call localize(Tensor ids, int32_t start, int32_t stop, Tensor rows, Tensor held) {
  require(start < stop, "the rows", "must not be empty");
  int64_t count = ids.size();
  return Localize{
      array<int32_t>("ids", ids, count), count, start, stop, array<int32_t>("rows", rows, count),
      array("held", held, count)};
}

inline void define_collectives(nb::module_& module) {
  nb::class_<Board>(module, "Board").def("__init__", make_board);
  module.def("board_bytes", board_bytes).def("localize", localize);
  module.def("all_reduce", all_reduce).def("all_gather", all_gather);
}

}  // namespace polyrail

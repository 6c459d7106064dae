// Ranks on one host exchange rows through shared memory, without leaving a recorded step.
#pragma once

#include <poll.h>

#include <algorithm>
#include <numeric>

#include "matrix.h"
#include "team.h"

namespace polyrail {

// The shared memory that all ranks map. Each rank has a count of the rounds that it has published,
// and two slots for double buffering: once all ranks have published a round, none is still reading
// the round before it.
class Board {
 public:
  static constexpr int64_t kPiece = 1024, kPieces = 256;  // floats in a piece, pieces in a slot

  struct Desk {
    alignas(2 * kCacheLine) uint64_t rounds;
    alignas(2 * kCacheLine) float slots[2][kPieces][kPiece];
  };

  // `lifelines` holds the reading end of a pipe for each rank, which becomes readable when that
  // rank exits or dies.
  Board(void* memory, int rank, const std::vector<int>& lifelines)
      : rank(rank), size(lifelines.size()), desks_(static_cast<Desk*>(memory)) {
    for (int lifeline : lifelines) lifelines_.push_back({lifeline, POLLIN, 0});
  }

  uint64_t rounds(int of) const { return __atomic_load_n(&desks_[of].rounds, __ATOMIC_ACQUIRE); }

  float* piece(int of, uint64_t round, int64_t index) const {
    return desks_[of].slots[round % 2][index];
  }

  // Publishes this rank's slot and waits for the other ranks to publish theirs. Once any rank has
  // left, it always returns false.
  bool meet(uint64_t round) {
    if (broken_) return false;
    __atomic_store_n(&desks_[rank].rounds, round + 1, __ATOMIC_RELEASE);
    for (int peer = 0; peer < size && !broken_; ++peer) broken_ = !wait_for(peer, round);
    return !broken_;
  }

  const int rank, size;

 private:
  static constexpr int kSpinsPerYield = 256;
  static constexpr std::chrono::milliseconds kSpinTime{5}, kDozeTime{200};
  static constexpr std::chrono::microseconds kDoze{50};
  static constexpr int kSleepMilliseconds = 2;

  bool wait_for(int peer, uint64_t round) {
    using Clock = std::chrono::steady_clock;
    for (auto start = Clock::now();;) {
      for (int spin = 0; spin < kSpinsPerYield; ++spin) {
        if (rounds(peer) > round) return true;
        relax();
      }
      auto waited = Clock::now() - start;
      if (waited < kSpinTime) {
        std::this_thread::yield();
        continue;
      }
      // A peer may exit right after publishing, so its count is checked again before giving up.
      pollfd watched[] = {lifelines_[rank], lifelines_[peer]};
      if (poll(watched, 2, waited < kDozeTime ? 0 : kSleepMilliseconds) > 0)
        return rounds(peer) > round;
      std::this_thread::sleep_for(kDoze);
    }
  }

  Desk* const desks_;
  std::vector<pollfd> lifelines_;
  bool broken_ = false;
};

// Publishes `x` piece by piece, then calls `take(round, index, row, first column)` for each piece.
template <class Take>
void exchange(Team& team, Board& board, Matrix<float> x, int64_t widest, Take take) {
  int64_t in_a_row = ceil_div(widest, Board::kPiece), pieces = x.rows * in_a_row;
  for (int64_t done = 0; done < pieces; done += Board::kPieces) {
    uint64_t round = board.rounds(board.rank);
    auto for_each_piece = [&](auto run) {
      team.for_each_row(std::min(pieces - done, Board::kPieces), [&](int64_t index) {
        run(round, index, (done + index) / in_a_row, (done + index) % in_a_row * Board::kPiece);
      });
    };
    for_each_piece([&](uint64_t, int64_t index, int64_t row, int64_t first) {
      if (int64_t count = std::min(x.columns - first, Board::kPiece); count > 0)
        std::copy_n(x[row] + first, count, board.piece(board.rank, round, index));
    });
    team.in_range(0, board.meet(round), "a rank left while the others needed it");
    for_each_piece(take);
  }
}

// Sums in the order of the ranks, so a row's bits depend neither on the rank nor on the batch.
struct AllReduce {
  Board& board;
  Matrix<float> x, out;

  void operator()(Team& team) const {
    exchange(team, board, x, x.columns, [&](uint64_t round, int64_t index, auto row, auto first) {
      int64_t count = std::min(x.columns - first, Board::kPiece);
      float* sum = out[row] + first;
      std::copy_n(board.piece(0, round, index), count, sum);
      for (int rank = 1; rank < board.size; ++rank)
        std::transform(sum, sum + count, board.piece(rank, round, index), sum, std::plus{});
    });
  }
};

struct AllGather {
  Board& board;
  std::vector<int64_t> widths;
  Matrix<float> x, out;

  void operator()(Team& team) const {
    int64_t widest = *std::max_element(widths.begin(), widths.end());
    exchange(team, board, x, widest, [&](uint64_t round, int64_t index, auto row, auto first) {
      float* share = out[row];
      for (int rank = 0; rank < board.size; share += widths[rank++])
        if (int64_t count = std::min(widths[rank] - first, Board::kPiece); count > 0)
          std::copy_n(board.piece(rank, round, index), count, share + first);
    });
  }
};

struct Localize {
  const int32_t* ids;
  int64_t count;
  int32_t start, stop;
  int32_t* rows;
  float* held;

  void operator()(Team& team) const {
    team.for_each_row(count, [&](int64_t token) {
      int32_t nearest = std::clamp(ids[token], start, stop - 1);
      rows[token] = nearest - start;
      held[token] = nearest == ids[token];
    });
  }
};

}  // namespace polyrail

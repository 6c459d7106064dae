// The thread pool, called a team, that runs every kernel. All its threads enter each call and
// divide its tasks among them.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <vector>

#include "simd.h"

namespace polyrail {

// Memory that grows to the largest size asked of it. Its contents last until it next grows.
class Scratch {
 public:
  template <class T>
  T* reserve(int64_t count) {
    size_t needed = ceil_div(count * sizeof(T), kCacheLine);
    if (needed > lines_.size()) lines_ = std::vector<Line>(std::bit_ceil(needed));
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kCacheLine) Line {
    std::byte bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

// A counter that threads wait on. They spin first, because waking a sleeping thread takes longer
// than most kernels run. They also yield now and then, in case the thread that they wait for needs
// the core.
class alignas(kCacheLine) Signal {
 public:
  uint32_t value() const { return value_.load(std::memory_order_acquire); }

  void advance() {
    value_.fetch_add(1);
    if (sleepers_.load() > 0) value_.notify_all();
  }

  void wait_past(uint32_t seen) {
    using Clock = std::chrono::steady_clock;
    Clock::time_point deadline;
    for (int round = 0; round == 0 || Clock::now() < deadline; ++round) {
      for (int spin = 0; spin < kSpinsPerYield; ++spin) {
        if (value() != seen) return;
        relax();
      }
      if (round == 0) deadline = Clock::now() + kSpinTime;
      std::this_thread::yield();
    }
    ++sleepers_;
    value_.wait(seen);
    --sleepers_;
  }

 private:
  static constexpr int kSpinsPerYield = 256;
  // This is longer than the Python code takes between two steps.
  static constexpr std::chrono::milliseconds kSpinTime{2};
  std::atomic<uint32_t> value_{0};
  std::atomic<int> sleepers_{0};
};

class Worker;
using Call = std::function<void(Worker&)>;

// What the workers of one team have in common.
struct Commons {
  std::vector<std::unique_ptr<Worker>> workers;
  alignas(kCacheLine) std::atomic<int> arrived{0};
  Signal all_arrived;
  Scratch scratch;
  std::atomic<const char*> failure{nullptr};
};

class Worker {
 public:
  Worker(Commons& commons, int index, int size) : commons_(commons), index_(index), size_(size) {}

  int team_size() const { return size_; }

  // Calls `run(task)` once for each task, on some worker, and waits for all of them.
  // A worker walks its own range in order, so it can prefetch, and then helps its neighbours.
  template <class Run>
  void for_each(int64_t tasks, Run run) {
    for (int offset = 0; offset < std::min(size_, 1 + kNeighbours); ++offset) {
      int owner = (index_ + offset) % size_;
      int64_t begin = ceil_div(tasks * owner, size_), end = ceil_div(tasks * (owner + 1), size_);
      if (offset > 0 && end - begin < 2) continue;
      auto& taken = commons_.workers[owner]->taken_[turn_];
      for (int64_t task; (task = begin + taken.fetch_add(1, std::memory_order_relaxed)) < end;)
        run(task);
    }
    turn_ ^= 1;
    taken_[turn_].store(0, std::memory_order_relaxed);
    barrier();
  }

  // Like `for_each`, but hands out rows in batches, because one row is too cheap to be a task.
  template <class Run>
  void for_each_row(int64_t rows, Run run) {
    int64_t chunk = std::clamp<int64_t>(rows / size_, 1, 16);
    for_each(ceil_div(rows, chunk), [&](int64_t task) {
      for (int64_t row = task * chunk; row < std::min(rows, (task + 1) * chunk); ++row) run(row);
    });
  }

  void barrier() {
    uint32_t seen = commons_.all_arrived.value();
    if (commons_.arrived.fetch_add(1, std::memory_order_acq_rel) + 1 < size_)
      return commons_.all_arrived.wait_past(seen);
    commons_.arrived.store(0, std::memory_order_relaxed);
    commons_.all_arrived.advance();
  }

  // Scratch that the whole team sees. Every worker must ask, for the same size.
  template <class T>
  T* shared_scratch(int64_t count) {
    if (index_ == 0) commons_.scratch.reserve<T>(count);
    barrier();
    return commons_.scratch.reserve<T>(count);
  }

  // Checks an index, which is known only while the call runs. The kernel skips a bad index, and the
  // call throws once it has finished.
  bool in_range(int64_t index, int64_t size, const char* complaint) {
    if (index >= 0 && index < size) return true;
    commons_.failure = complaint;
    return false;
  }

  Scratch scratch;

 private:
  static constexpr int kNeighbours = 3;
  Commons& commons_;
  const int index_, size_;
  int turn_ = 0;  // two counters take turns, so one can be reset while the other is in use
  alignas(kCacheLine) std::atomic<int64_t> taken_[2] = {};
};

class Team {
 public:
  explicit Team(int size) {
    if (size < 1) throw std::invalid_argument("a team needs at least one thread");
    for (int index = 0; index < size; ++index)
      commons_.workers.push_back(std::make_unique<Worker>(commons_, index, size));
    try {
      for (int index = 1; index < size; ++index)
        threads_->emplace_back([this, index] { serve(*commons_.workers[index]); });
    } catch (...) {
      dismiss();
      throw;
    }
  }

  ~Team() {
    if (getpid() == process_)
      dismiss();
    else
      threads_.release();  // a forked child has no threads to join
  }

  // The calling thread works too.
  void run(const Call& call) {
    if (getpid() != process_)
      throw std::runtime_error("threads do not survive fork(): create the engine in the child");
    std::lock_guard lock(one_caller_);
    call_ = &call;
    started_.advance();
    perform(*commons_.workers[0]);
    if (const char* failure = commons_.failure.exchange(nullptr)) throw std::out_of_range(failure);
  }

 private:
  void perform(Worker& worker) noexcept {
    (*call_)(worker);
    worker.barrier();
  }

  void serve(Worker& worker) {
    for (uint32_t seen = 0;; ++seen) {
      started_.wait_past(seen);
      if (call_ == nullptr) return;
      perform(worker);
    }
  }

  void dismiss() {
    call_ = nullptr;
    started_.advance();
    for (auto& thread : *threads_) thread.join();
  }

  Commons commons_;
  Signal started_;
  const Call* call_ = nullptr;
  std::mutex one_caller_;
  const pid_t process_ = getpid();
  std::unique_ptr<std::vector<std::thread>> threads_ = std::make_unique<std::vector<std::thread>>();
};

}  // namespace polyrail

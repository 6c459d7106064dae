// The thread pool, called a team, that runs every kernel.
//
// The calling thread leads: it runs the kernel's own code, and shares each parallel loop as a job.
// Helpers join a job if they are running, and the leader waits only for those that have joined. So
// a helper that is asleep, or whose core another process has taken, holds nothing up.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "simd.h"

namespace polyrail {

// Memory that grows to the largest size asked of it. Its contents last until it next grows.
class Scratch {
 public:
  template <class T>
  T* reserve(int64_t count) {
    return static_cast<T*>(reserve_bytes(count * sizeof(T)));
  }

 private:
  struct alignas(kCacheLine) Line {
    std::byte bytes[kCacheLine];
  };

  void* reserve_bytes(int64_t size);

  std::vector<Line> lines_;
};

class Team;
using Call = std::function<void(Team&)>;

// One thread's part in a job.
class Worker {
 public:
  Worker(Team& team, int index) : team_(team), index_(index) {}

  // Takes one of the job's tasks. A worker walks its own range in order, so that it can prefetch,
  // and then helps with the others. Once there is no task, the job may be over: the worker must not
  // touch anything of the leader's again, not even what its own closure has captured.
  std::optional<int64_t> next_task();

  Scratch scratch;

 private:
  friend class Team;
  using Clock = std::chrono::steady_clock;

  bool join(uint32_t job);
  bool offer_core();

  Team& team_;
  const int index_;
  uint32_t job_ = 0;
  int ranges_done_ = 0;
  Clock::time_point last_offer_;

  // Other threads read and write these.
  alignas(kCacheLine) std::atomic<int64_t> next_in_range_{0};
  int64_t range_end_ = 0;
  std::atomic<bool> has_joined_{false};
};

class Team {
 public:
  explicit Team(int size);
  ~Team();

  int size() const { return workers_.size(); }

  void run(const Call& call);

  // Calls `work(worker)` on some of the threads, each of which calls `worker.next_task()` until
  // there is none. Returns when all tasks are done.
  template <class Work>
  void share(int64_t tasks, const Work& work) {
    run_job(tasks, &work,
            [](const void* work, Worker& worker) { (*static_cast<const Work*>(work))(worker); });
  }

  // Calls `run(task)` once for each task, on some thread, and waits for all of them.
  template <class Run>
  void for_each(int64_t tasks, const Run& run) {
    share(tasks, [&](Worker& worker) {
      while (auto task = worker.next_task()) run(*task);
    });
  }

  // Like `for_each`, but hands out rows in batches, because one row is too cheap to be a task.
  template <class Run>
  void for_each_row(int64_t rows, const Run& run) {
    int64_t chunk = std::clamp<int64_t>(rows / size(), 1, 16);
    for_each(ceil_div(rows, chunk), [&](int64_t task) {
      for (int64_t row = task * chunk; row < std::min(rows, (task + 1) * chunk); ++row) run(row);
    });
  }

  // Checks an index, which is known only while the call runs. The kernel skips a bad index, and the
  // call throws once it has finished.
  bool in_range(int64_t index, int64_t size, const char* complaint) {
    if (index >= 0 && index < size) return true;
    failure_ = complaint;
    return false;
  }

  // The leader reserves this, for what passes from one of a kernel's jobs to the next.
  Scratch scratch;

 private:
  friend class Worker;
  using Function = void (*)(const void*, Worker&);

  void run_job(int64_t tasks, const void* work, Function function) noexcept;
  void help(Worker& helper) noexcept;
  uint32_t wait_for_job_after(uint32_t seen);
  void dismiss();

  std::vector<std::unique_ptr<Worker>> workers_;
  std::unique_ptr<std::vector<std::thread>> threads_;
  std::mutex one_caller_;
  const int process_;
  std::atomic<const char*> failure_{nullptr};

  // The job's number is odd while helpers may join it.
  alignas(kCacheLine) std::atomic<uint32_t> job_{0};
  const void* work_ = nullptr;
  Function function_ = nullptr;
  alignas(kCacheLine) std::atomic<int> sleepers_{0};
};

}  // namespace polyrail

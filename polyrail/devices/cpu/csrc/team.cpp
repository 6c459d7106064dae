#include "team.h"

#include <unistd.h>

#include <stdexcept>

namespace polyrail {
namespace {

using namespace std::chrono_literals;

// A thread that waits spins first, because waking a sleeping thread takes longer than most kernels
// run. It also yields now and then, in case the thread that it waits for needs the core.
constexpr int kSpinsPerYield = 256;
// This is longer than the Python code takes between two steps.
constexpr auto kSpinTime = 2ms;

// A helper that loses its core in the middle of a task would hold up the job for a whole time
// slice. So it offers the core between tasks, well before the operating system would take it.
constexpr auto kOfferInterval = 200us;

// How many other ranges a helper looks into. The leader looks into all of them.
constexpr int kNeighbours = 3;

template <class IsDone>
bool spin_until(IsDone is_done) {
  for (int spin = 0; spin < kSpinsPerYield; ++spin) {
    if (is_done()) return true;
    relax();
  }
  return false;
}

}  // namespace

void* Scratch::reserve_bytes(int64_t size) {
  size_t needed = ceil_div(size, kCacheLine);
  if (needed > lines_.size()) lines_ = std::vector<Line>(std::bit_ceil(needed));
  return lines_.data();
}

std::optional<int64_t> Worker::next_task() {
  const bool leads = index_ == 0;
  if (!leads && Clock::now() - last_offer_ > kOfferInterval && !offer_core()) return std::nullopt;
  const int size = team_.size(), ranges = leads ? size : std::min(size, 1 + kNeighbours);
  for (; ranges_done_ < ranges; ++ranges_done_) {
    Worker& owner = *team_.workers_[(index_ + ranges_done_) % size];
    // Reading first leaves a finished range's cache line where it is.
    if (owner.next_in_range_.load(std::memory_order_relaxed) >= owner.range_end_) continue;
    int64_t task = owner.next_in_range_.fetch_add(1, std::memory_order_relaxed);
    if (task < owner.range_end_) return task;
  }
  return std::nullopt;
}

// The helper sets its flag and then reads the job's number, and the leader closes the job and then
// reads the flag. So either the helper sees that it is too late, or the leader waits for it.
bool Worker::join(uint32_t job) {
  has_joined_.store(true);
  if (team_.job_.load() == job) return true;
  has_joined_.store(false, std::memory_order_release);
  return false;
}

// Returns whether the job is still open afterwards.
bool Worker::offer_core() {
  has_joined_.store(false, std::memory_order_release);
  std::this_thread::yield();
  last_offer_ = Clock::now();
  return join(job_);
}

Team::Team(int size) : threads_(std::make_unique<std::vector<std::thread>>()), process_(getpid()) {
  if (size < 1) throw std::invalid_argument("a team needs at least one thread");
  for (int index = 0; index < size; ++index)
    workers_.push_back(std::make_unique<Worker>(*this, index));
  try {
    for (int index = 1; index < size; ++index)
      threads_->emplace_back([this, index] { help(*workers_[index]); });
  } catch (...) {
    dismiss();
    throw;
  }
}

Team::~Team() {
  if (getpid() == process_)
    dismiss();
  else
    threads_.release();  // a forked child has no threads to join
}

void Team::run(const Call& call) {
  if (getpid() != process_)
    throw std::runtime_error("threads do not survive fork(): create the engine in the child");
  std::lock_guard lock(one_caller_);
  call(*this);
  if (failure_.load()) throw std::out_of_range(failure_.exchange(nullptr));
}

void Team::run_job(int64_t tasks, const void* work, Function function) noexcept {
  Worker& leader = *workers_[0];
  // A single task is not worth the helpers' attention, so the leader gets the only range.
  const int owners = tasks > 1 ? size() : 1;
  for (int index = 0; index < owners; ++index) {
    Worker& owner = *workers_[index];
    owner.next_in_range_.store(ceil_div(tasks * index, owners), std::memory_order_relaxed);
    owner.range_end_ = ceil_div(tasks * (index + 1), owners);
  }
  leader.ranges_done_ = 0;
  if (owners == 1) return function(work, leader);

  work_ = work, function_ = function;
  job_.fetch_add(1);
  if (sleepers_.load() > 0) job_.notify_all();
  function(work, leader);
  job_.fetch_add(1);
  for (int index = 1; index < size(); ++index)
    while (!spin_until([&] { return !workers_[index]->has_joined_.load(); }))
      std::this_thread::yield();
}

void Team::help(Worker& helper) noexcept {
  for (;;) {
    helper.job_ = wait_for_job_after(helper.job_);
    if (!helper.join(helper.job_)) continue;
    if (function_ == nullptr) return;
    helper.ranges_done_ = 0;
    function_(work_, helper);
    helper.has_joined_.store(false, std::memory_order_release);
  }
}

uint32_t Team::wait_for_job_after(uint32_t seen) {
  uint32_t job;
  auto is_open = [&] { return (job = job_.load(std::memory_order_acquire)) != seen && job % 2; };
  if (spin_until(is_open)) return job;
  for (auto deadline = Worker::Clock::now() + kSpinTime; Worker::Clock::now() < deadline;) {
    std::this_thread::yield();
    if (spin_until(is_open)) return job;
  }
  ++sleepers_;
  while (!is_open()) job_.wait(job);
  --sleepers_;
  return job;
}

// A job with no function, which stays open, ends the helpers.
void Team::dismiss() {
  function_ = nullptr;
  job_.fetch_add(1);
  job_.notify_all();
  for (auto& thread : *threads_) thread.join();
}

}  // namespace polyrail

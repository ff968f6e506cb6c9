// Lets Ctrl-C stop a long call between two phases.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstdint>

// The parts of Python's C API that detect SIGINT. _native/cpu_library.py supplies them.
struct JcPython {
  int (*acquire_gil)();
  void (*release_gil)(int);
  int (*consume_interrupt)();  // PyOS_InterruptOccurred: clears the signal and runs no handler
  uintptr_t main_thread;
};

namespace jc {

inline JcPython python = {};

// One call's state, shared by all of its threads.
class InterruptPoller {
 public:
  // A short call does not read the clock.
  explicit InterruptPoller(bool is_enabled) : is_enabled_(is_enabled) {
    if (is_enabled) next_poll_ = Clock::now() + kPollInterval;
  }

  bool is_requested() const { return is_requested_.load(std::memory_order_relaxed); }

  // Whether to stop. Only Python's main thread receives signals, so only it polls.
  bool poll() {
    if (!is_enabled_) return false;
    if (uintptr_t(pthread_self()) == python.main_thread && Clock::now() >= next_poll_) {
      const int state = python.acquire_gil();
      if (python.consume_interrupt()) is_requested_.store(true, std::memory_order_relaxed);
      python.release_gil(state);
      next_poll_ = Clock::now() + kPollInterval;
    }
    return is_requested();
  }

 private:
  using Clock = std::chrono::steady_clock;
  // Another Python thread may hold the GIL for 5 ms at each poll.
  static constexpr std::chrono::milliseconds kPollInterval{100};

  const bool is_enabled_;
  std::atomic<bool> is_requested_{false};
  Clock::time_point next_poll_;
};

}  // namespace jc

// Host syncs. Kernels run at once, but the host sees their results only when it waits, as it would on a GPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstring>
#include <list>
#include <mutex>

namespace emulator {
enum class SyncDebugMode { Default, Warn, Error };  // of torch.cuda.set_sync_debug_mode
inline std::atomic<SyncDebugMode> sync_debug_mode{SyncDebugMode::Default};
inline std::atomic<int64_t> launched{0}, awaited{0};  // kernels that were queued, and that the host has waited for

// Non-blocking copies to pinned memory. Their targets hold NaN, or -1, until they are delivered.
class LateCopies {
 public:
  void hold_back(const at::Tensor& to) {
    if (!to.is_non_overlapping_and_dense() || !to.numel()) return;
    auto* data = static_cast<char*>(to.data_ptr());
    std::lock_guard guard(lock);
    copies.push_back({launched, to.storage(), data, std::string(data, to.nbytes())});
    std::memset(data, 0xff, to.nbytes());
  }

  void deliver(int64_t last_kernel) {
    std::list<Copy> delivered;  // freed outside the lock, since that can need the GIL
    std::lock_guard guard(lock);
    while (!copies.empty() && copies.front().kernel <= last_kernel) {
      const Copy& copy = copies.front();
      std::memcpy(copy.to, copy.bytes.data(), copy.bytes.size());
      delivered.splice(delivered.end(), copies, copies.begin());
    }
  }

 private:
  struct Copy {
    int64_t kernel;
    c10::Storage owner;
    char* to;
    std::string bytes;
  };
  std::mutex lock;
  std::list<Copy> copies;
};

inline auto& late_copies = *new LateCopies;

inline void finish(int64_t last_kernel) {
  late_copies.deliver(last_kernel);
  awaited = std::max<int64_t>(awaited, last_kernel);
}

inline void warn_of_sync(const std::string& cause) {
  if (sync_debug_mode == SyncDebugMode::Warn) TORCH_WARN("called a synchronizing CUDA operation: ", cause);
}

// The host waits for everything that is queued.
inline void drain(const std::string& cause) {
  finish(launched);
  TORCH_CHECK(sync_debug_mode != SyncDebugMode::Error, "called a synchronizing CUDA operation: ", cause);
  warn_of_sync(cause);
}

// CUDA's debug mode lets a wait for an event pass. Here it is at least warned of, unless the event is long past.
inline void wait_for_event(int64_t last_kernel) {
  if (last_kernel > awaited) warn_of_sync("waiting for an event");
  finish(last_kernel);
}
}  // namespace emulator

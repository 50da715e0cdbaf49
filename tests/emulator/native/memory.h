// The devices and their memory, which is the host's. Locks and tables are never destroyed, as tensors outlive them.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <mutex>
#include <set>

namespace emulator {
using c10::Device;
using c10::DeviceIndex;
using c10::kCPU;
using c10::kCUDA;

inline int gpus = 1;
inline thread_local DeviceIndex current = 0;  // as in CUDA, a new thread starts on device 0
inline int64_t capacity = INT64_MAX;
inline std::atomic<int64_t> allocated{0}, peak{0};  // of all devices together, since a rank uses one

inline Device indexed(Device device) {
  TORCH_CHECK(device.index() < gpus, "CUDA error: invalid device ordinal");
  return device.has_index() ? device : Device(kCUDA, current);
}

// Hands host memory to a device, which counts it in the blocks of CUDA's allocator.
inline c10::DataPtr on_device(c10::DataPtr host, size_t size, Device device) {
  struct Block {
    c10::DataPtr host;
    int64_t bytes;
    ~Block() { allocated -= bytes; }
  };
  const int64_t bytes = (size + 511) / 512 * 512;
  TORCH_CHECK_WITH(
      OutOfMemoryError, allocated + bytes <= capacity, "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
  peak = std::max<int64_t>(peak, allocated += bytes);
  void* data = host.get();
  return {data, new Block{std::move(host), bytes}, [](void* block) { delete static_cast<Block*>(block); }, device};
}

struct DeviceMemory : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    return on_device(c10::GetCPUAllocator()->allocate(size), size, Device(kCUDA, current));
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

class PinnedMemory : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(std::max<size_t>(size, 1));
    std::lock_guard guard(lock);
    blocks.insert(data);
    return {data, data, release, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }

  static bool holds(const void* data) {
    std::lock_guard guard(lock);
    return blocks.contains(data);
  }

 private:
  static void release(void* data) {
    std::lock_guard guard(lock);
    blocks.erase(data);
    c10::free_cpu(data);
  }

  static inline std::mutex& lock = *new std::mutex;
  static inline auto& blocks = *new std::set<const void*>;
};

inline auto& device_memory = *new DeviceMemory;
inline auto& pinned_memory = *new PinnedMemory;
}  // namespace emulator

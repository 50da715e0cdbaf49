// A CUDA device for the CPU build of torch. Python calls these functions through ctypes.

#include "dispatch.h"

// torch looks up the hooks under this name.
namespace at {
using CUDAHooks = emulator::Hooks;
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at

using namespace emulator;

extern "C" {
void emulator_configure(int count, int64_t bytes) {
  gpus = count;
  capacity = bytes;
  c10::SetAllocator(kCUDA, &device_memory);
  c10::impl::registerDeviceGuard(kCUDA, new Guard);
}

void emulator_register() { register_kernels(); }

// False if the memory does not suffice, since no exception passes through ctypes.
int emulator_resize_storage(c10::StorageImpl* storage, size_t size) try {
  auto data = on_device(c10::GetCPUAllocator()->allocate(size), size, storage->device());
  if (size && storage->nbytes()) std::memcpy(data.get(), storage->data(), std::min(size, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(size);
  return true;
} catch (const c10::OutOfMemoryError&) {
  return false;
}

void emulator_set_default_generator(int index, c10::GeneratorImpl* generator) {
  default_generators[index] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

void emulator_set_sync_debug_mode(int mode) { sync_debug_mode = static_cast<SyncDebugMode>(mode); }
int emulator_device() { return current; }
void emulator_set_device(int index) { current = index; }
int64_t emulator_allocated() { return allocated; }
int64_t emulator_peak() { return peak; }
void emulator_reset_peak() { peak = allocated.load(); }
}

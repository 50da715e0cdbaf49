// What torch asks of a backend: random generators, hooks, and a guard for devices, streams and events.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include <map>

#include "memory.h"
#include "syncs.h"

namespace emulator {
using c10::Stream;

// A CPU generator with the seed inverted, since a GPU draws other numbers from the same seed.
struct Generator : c10::GeneratorImpl {
  at::Generator host = at::detail::createCPUGenerator();

  explicit Generator(Device device) : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(~seed); }
  uint64_t current_seed() const override { return ~host.current_seed(); }
  uint64_t seed() override { return ~host.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device_);
    copy->host = host.clone();
    return copy;
  }
};

inline auto& default_generators = *new std::map<int, at::Generator>;  // those of torch.cuda.default_generators

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return gpus; }
  DeviceIndex deviceCount() const override { return gpus; }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(data); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  at::Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(indexed({kCUDA, index}));
  }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators.at(indexed({kCUDA, index}).index());
  }
};

// All streams are one. An event is the number of the last kernel before it.
struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return gpus; }
  Device getDevice() const override { return {kCUDA, current}; }
  void setDevice(Device device) const override { current = indexed(device).index(); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(DeviceIndex) const override { drain("synchronize"); }

  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, indexed(device)); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return getStream(stream.device()); }
  void synchronizeStream(const Stream&) const override { drain("synchronize"); }
  bool queryStream(const Stream&) const override {
    finish(launched);
    return true;
  }

  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(++launched);
  }
  void block(void*, const Stream&) const override {}
  void synchronizeEvent(void* event) const override { wait_for_event(reinterpret_cast<int64_t>(event)); }
  bool queryEvent(void* event) const override {
    finish(reinterpret_cast<int64_t>(event));
    return true;
  }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }
};
}  // namespace emulator

// The CPU tensors that a kernel gets in place of device tensors. They share the memory.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <vector>

#include "memory.h"

namespace emulator {
using at::Tensor;
using c10::DispatchKey;
using c10::Storage;

// One call's aliases. A view takes its device from its storage, so they have storages of their own.
class Aliases {
 public:
  Tensor to_host(const Tensor& tensor, bool is_written) {
    const Storage& storage = tensor.storage();
    TORCH_CHECK(!tensor.numel() || storage.data(), "CUDA error: an illegal memory access (the storage was freed)");
    Storage& host = host_of[storage.unsafeGetStorageImpl()];
    if (!host) {
      host = Storage(Storage::use_byte_size_t(), storage.nbytes(), borrow(storage), c10::GetCPUAllocator(), true);
      device_of[host.unsafeGetStorageImpl()] = storage;
    }
    return pairs.emplace_back(Pair{tensor, view_on(host, DispatchKey::CPU, tensor), is_written}).host;
  }

  // The device tensor for a kernel's result: one of its inputs, a view of one, or a new tensor.
  Tensor to_device(const Tensor& result, Device device) {
    for (const Pair& pair : pairs) {
      if (pair.host.is_same(result)) return pair.device;
    }
    Storage& storage = device_of[result.storage().unsafeGetStorageImpl()];
    if (!storage) {
      const size_t size = result.storage().nbytes();
      auto data = on_device(borrow(result.storage()), size, device);
      storage = Storage(Storage::use_byte_size_t(), size, std::move(data), &device_memory, true);
    }
    return view_on(storage, DispatchKey::CUDA, result);
  }

  // A kernel may have resized its `out`.
  void write_back() {
    for (auto& [device, host, is_written] : pairs) {
      if (!is_written) continue;
      if (const Storage& grown = host.storage(); grown.data() != device.storage().data()) {
        auto data = on_device(std::move(grown.mutable_data_ptr()), grown.nbytes(), device.device());
        device.storage().set_data_ptr_noswap(std::move(data));
        device.storage().set_nbytes(grown.nbytes());
      }
      if (host.sizes() != device.sizes() || host.strides() != device.strides()) {
        device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }

  // gloo's futures hand aliases to DDP, where NCCL's would hand it the device tensors.
  static bool is_alias(const Tensor& tensor) { return tensor.storage().data_ptr().get_deleter() == give_back; }

 private:
  struct Pair {
    Tensor device, host;
    bool is_written;
  };
  std::vector<Pair> pairs;
  std::map<c10::StorageImpl*, Storage> host_of, device_of;

  static c10::DataPtr borrow(const Storage& owner) {
    return {const_cast<void*>(owner.data()), new Storage(owner), give_back, Device(kCPU)};
  }
  static void give_back(void* owner) { delete static_cast<Storage*>(owner); }

  static Tensor view_on(Storage storage, DispatchKey key, const Tensor& like) {
    auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
    view._set_conj(like.is_conj());
    view._set_neg(like.is_neg());
    return view;
  }
};
}  // namespace emulator

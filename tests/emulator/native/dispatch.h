// Runs an operator's CPU kernel on device tensors, under CUDA's rules.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <span>
#include <unordered_set>

#include "aliases.h"
#include "backend.h"

namespace emulator {
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;
using Names = const std::unordered_set<std::string>;

// The size of their result, or its value on the host, depends on the device's data.
inline Names syncing = {"aten::_local_scalar_dense", "aten::equal",    "aten::nonzero",    "aten::masked_select",
                        "aten::bincount",            "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive"};
inline Names indexing = {"aten::index", "aten::_index_put_impl_"};
inline Names matmuls = {"aten::mm",      "aten::addmm",    "aten::addmm_",      "aten::bmm",
                        "aten::baddbmm", "aten::baddbmm_", "aten::convolution", "aten::convolution_backward"};
// They touch no data, or only call other operators.
inline Names needing_no_aliases = {"aten::as_strided", "aten::view",    "aten::_reshape_alias", "aten::unfold",
                                   "aten::set_",       "aten::resize_", "aten::is_set_to",      "aten::native_dropout"};
// Their one kernel for all devices calls into the CUDA library.
inline Names composite = {"aten::copy_", "aten::convolution", "aten::convolution_backward"};

template <class Function>
IValue map_tensors(const IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

inline std::span<IValue> arguments_of(const OperatorHandle& op, Stack* stack) {
  return std::span(*stack).last(op.schema().arguments().size());
}

inline std::span<IValue> results_of(const OperatorHandle& op, Stack* stack) {
  return std::span(*stack).last(op.schema().returns().size());
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

inline void run_cpu_kernel(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

// Tensor cores add up half-precision products in fp32, and round once. Most CPUs are also much faster that way.
inline void run_matmul(const OperatorHandle& op, Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const auto dtype = arguments[0].toTensor().scalar_type();
  const auto has_other_dtype = [&](const IValue& value) {
    return value.isTensor() && value.toTensor().defined() && value.toTensor().scalar_type() != dtype;
  };
  if ((dtype != at::kHalf && dtype != at::kBFloat16) || std::ranges::any_of(arguments, has_other_dtype)) {
    return run_cpu_kernel(op, stack);
  }
  Tensor out;
  for (size_t i = 0; i < arguments.size(); i++) {
    if (is_written(op.schema().arguments()[i])) out = arguments[i].toTensor();
    arguments[i] = map_tensors(arguments[i], [](const Tensor& tensor) { return tensor.to(at::kFloat); });
  }
  run_cpu_kernel(op, stack);
  for (IValue& result : results_of(op, stack)) {
    result = map_tensors(result, [&](const Tensor& exact) -> Tensor {
      return out.defined() ? out.resize_(exact.sizes()).copy_(exact) : exact.to(dtype);
    });
  }
}

// The device of a call. A `device` argument becomes the CPU.
inline Device take_device(const std::string& name, std::span<IValue> arguments) {
  std::optional<Device> device;
  for (IValue& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().is_cuda()) {
      device = indexed(argument.toDevice());
      argument = Device(kCPU);
    }
    map_tensors(argument, [&](const Tensor& tensor) {
      if (!device && tensor.is_cuda()) device = tensor.device();
      return tensor;
    });
  }
  TORCH_CHECK(device, "Expected a 'cpu' device type for generator but found 'cuda' (", name, ")");
  return *device;
}

inline at::Generator host_generator(const std::string& name, const IValue& given, Device device) {
  const auto generator = given.isNone() ? default_generators.at(device.index()) : given.toGenerator();
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu' (", name, ")");
  return generator.get<Generator>()->host;
}

inline void run_on_aliases(const OperatorHandle& op, Stack* stack) {
  const std::string& name = op.schema().name();
  const auto arguments = arguments_of(op, stack);
  const Device device = take_device(name, arguments);
  bool syncs = syncing.contains(name) || (name == "aten::repeat_interleave" && arguments[1].isNone());
  Aliases aliases;
  for (size_t i = 0; i < arguments.size(); i++) {
    const c10::Argument& formal = op.schema().arguments()[i];
    const bool is_index = formal.name() == "indices" && indexing.contains(name);
    if (formal.name() == "generator") arguments[i] = host_generator(name, arguments[i], device);
    arguments[i] = map_tensors(arguments[i], [&](const Tensor& tensor) {
      const bool may_be_on_host = is_index || (tensor.dim() == 0 && !is_written(formal));
      TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && may_be_on_host),
                  "Expected all tensors to be on the same device, but found at least two devices, ", device, " and ",
                  tensor.device(), "! (argument ", formal.name(), " of ", name, ")");
      syncs |= is_index && (tensor.is_cpu() || tensor.scalar_type() == at::kBool);
      return tensor.is_cuda() ? aliases.to_host(tensor, is_written(formal)) : tensor;
    });
  }
  launched++;
  if (syncs) drain(name);
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  matmuls.contains(name) ? run_matmul(op, stack) : run_cpu_kernel(op, stack);
  aliases.write_back();
  for (IValue& result : results_of(op, stack)) {
    result = map_tensors(result, [&](const Tensor& tensor) { return aliases.to_device(tensor, device); });
  }
}

// `copy_` is the one operator that takes tensors of two devices.
inline void run_copy(const OperatorHandle& op, Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const Tensor to = arguments[0].toTensor(), from = arguments[1].toTensor();
  const bool is_blocking = !arguments[2].toBool();
  if (to.is_meta()) return torch::jit::drop(stack, 2);
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  const bool is_late = to.is_cpu() && !is_blocking && PinnedMemory::holds(to.storage().data());
  launched++;
  if (from.is_cpu()) late_copies.deliver(launched);  // the stream's order holds for a copy that goes back
  if (to.numel() && to.is_cpu() && !is_late) drain("a copy to the host");
  if (to.numel() && from.is_cpu() && is_blocking && !Aliases::is_alias(from)) drain("a blocking copy to the device");
  Aliases aliases;
  if (to.is_cuda()) arguments[0] = aliases.to_host(to, true);
  if (from.is_cuda()) arguments[1] = aliases.to_host(from, false);
  run_cpu_kernel(op, stack);
  if (is_late) late_copies.hold_back(to);
  stack->back() = to;
}

inline torch::CppFunction kernel_for(const std::string& name) {
  using torch::CppFunction;
  if (name == "aten::copy_") return CppFunction::makeFromBoxedFunction<run_copy>();
  if (needing_no_aliases.contains(name)) return CppFunction::makeFromBoxedFunction<run_cpu_kernel>();
  return CppFunction::makeFromBoxedFunction<run_on_aliases>();
}

inline torch::Library& new_library(const std::string& space) {  // never destroyed, which would undo it
  return *new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
}

// Each operator with a CPU kernel is registered by name. A fallback alone would lose to the composite kernels.
inline void register_kernels() {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard quietly(&silence);  // c10d has CUDA kernels, which are replaced
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    const std::string space(*name.getNamespace());
    const bool runs_on_cpu = composite.contains(name.name) || op->hasKernelForDispatchKey(DispatchKey::CPU);
    const bool lacks_kernel = space == "c10d" || (space == "aten" && !op->hasKernelForDispatchKey(DispatchKey::CUDA));
    if (op->hasSchema() && runs_on_cpu && lacks_kernel) {
      new_library(space).impl(c10::toString(name).c_str(), kernel_for(name.name));
    }
  }
  new_library("_").fallback(torch::CppFunction::makeFromBoxedFunction<run_on_aliases>());
}
}  // namespace emulator

// Lets a CPU build of torch hold tensors that say they are on cuda:0, while their bytes are in host memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <torch/library.h>

namespace at {

// The registry knows the hooks by this name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return hasCUDA(); }
  bool isAvailable() const override { return hasCUDA(); }
  void init() const override {}

  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex current_device() const override { return 0; }
  DeviceIndex getCurrentDevice() const override { return current_device(); }
  bool hasPrimaryContext(DeviceIndex index) const override { return index == 0; }

  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }

  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

namespace {

C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::FakeGuardImpl<c10::DeviceType::CUDA>);

// A tensor on `device` over the same bytes, which it keeps alive.
at::Tensor alias_on(const at::Tensor& source, c10::Device device) {
  auto held = std::make_unique<c10::Storage>(source.storage());
  void* bytes = held->mutable_data();
  const size_t size = held->nbytes();
  c10::DataPtr pointer(bytes, held.release(), [](void* context) { delete static_cast<c10::Storage*>(context); }, device);
  const auto key = device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), size, std::move(pointer)), c10::DispatchKeySet(key), source.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
  return alias;
}

}  // namespace

TORCH_LIBRARY(simulated, library) {
  library.def("on_device(Tensor source) -> Tensor", [](const at::Tensor& t) { return alias_on(t, {c10::kCUDA, 0}); });
  library.def("on_host(Tensor source) -> Tensor", [](const at::Tensor& t) { return alias_on(t, c10::kCPU); });
}

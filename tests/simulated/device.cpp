// Lets a CPU build of torch hold tensors that say they are on cuda:0, while their bytes are in host memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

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

// What a block of memory stands for. A block that is allocated while the host computes a device's operator is scratch,
// which counts nowhere, until it becomes the operator's result.
enum Place { kHost, kDevice, kScratch };

thread_local bool allocates_scratch = false;

// The bytes of all tensors, by place. Mapped files and NumPy's arrays do not pass through torch's allocator.
struct Ledger {
  std::mutex mutex;
  std::unordered_map<void*, std::pair<int64_t, Place>> blocks;
  int64_t live[3] = {}, peak[3] = {};

  void add(Place place, int64_t bytes) {
    live[place] += bytes;
    peak[place] = std::max(peak[place], live[place]);
  }
};

Ledger& ledger = *new Ledger;  // never destroyed, since tensors are still freed while the process exits

void release(void* pointer) {
  {
    std::lock_guard lock(ledger.mutex);
    if (auto block = ledger.blocks.extract(pointer)) ledger.add(block.mapped().second, -block.mapped().first);
  }
  c10::free_cpu(pointer);
}

void move_to_device(void* pointer) {
  std::lock_guard lock(ledger.mutex);
  const auto block = ledger.blocks.find(pointer);
  if (block == ledger.blocks.end()) return;
  auto& [bytes, place] = block->second;
  ledger.add(place, -bytes);
  place = kDevice;
  ledger.add(place, bytes);
}

struct CountingAllocator final : c10::Allocator {
  CountingAllocator() { c10::SetCPUAllocator(this, 1); }

  c10::DataPtr allocate(size_t bytes) override {
    void* pointer = c10::alloc_cpu(bytes);
    if (pointer != nullptr) {
      const Place place = allocates_scratch ? kScratch : kHost;
      std::lock_guard lock(ledger.mutex);
      ledger.blocks[pointer] = {bytes, place};
      ledger.add(place, bytes);
    }
    return {pointer, pointer, release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* target, const void* source, size_t bytes) const override { default_copy_data(target, source, bytes); }
};

CountingAllocator& allocator = *new CountingAllocator;

// A tensor on `device` over the same bytes, which it keeps alive.
at::Tensor alias_on(const at::Tensor& source, c10::Device device) {
  auto held = std::make_unique<c10::Storage>(source.storage());
  void* bytes = held->mutable_data();
  const size_t size = held->nbytes();
  if (device.is_cuda()) move_to_device(bytes);
  c10::DataPtr pointer(bytes, held.release(), [](void* context) { delete static_cast<c10::Storage*>(context); }, device);
  const auto key = device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), size, std::move(pointer)), c10::DispatchKeySet(key), source.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
  return alias;
}

}  // namespace

extern "C" {
int64_t live_bytes(int place) { return ledger.live[place]; }
int64_t peak_bytes(int place) { return ledger.peak[place]; }
void set_peak_bytes(int place, int64_t bytes) { ledger.peak[place] = bytes; }
bool exchange_allocates_scratch(bool value) { return std::exchange(allocates_scratch, value); }
}

TORCH_LIBRARY(simulated, library) {
  library.def("on_device(Tensor source) -> Tensor", [](const at::Tensor& t) { return alias_on(t, {c10::kCUDA, 0}); });
  library.def("on_host(Tensor source) -> Tensor", [](const at::Tensor& t) { return alias_on(t, c10::kCPU); });
}

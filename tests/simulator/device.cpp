// The native half of the simulated GPU: its streams, its hooks into torch, and a model of CUDA's caching allocator.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <map>
#include <mutex>

using namespace c10;

static const Device gpu(kCUDA, 0);
static thread_local int64_t current_stream = 0;

static Stream stream(int64_t id) { return Stream(Stream::UNSAFE, gpu, id); }

// Kernels finish before they return, so there is never anything to wait for.
struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return gpu; }
  Device exchangeDevice(Device) const override { return gpu; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return stream(current_stream); }
  Stream getDefaultStream(Device) const override { return stream(0); }
  Stream exchangeStream(Stream other) const override { return stream(std::exchange(current_stream, other.id())); }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, DeviceIndex) const noexcept override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// The allocator takes segments from the device and cuts them into blocks. A request gets the smallest idle block of its
// own pool, stream and size class. Segments are mapped lazily, so memory that is never written costs the host nothing.
constexpr size_t MiB = 1 << 20;

struct Block {
  char* start;
  size_t size;
  int64_t pool, stream;  // Pool 0 is the common one. The others belong to graphs.
  bool is_small, is_used;
  Block *before, *after;  // Its neighbours in the segment.

  auto key() const { return std::tuple(pool, stream, is_small, size, start); }
};

// Never destroyed, since tensors may outlive static objects.
static auto& mutex = *new std::recursive_mutex;
static auto& idle = *new std::map<decltype(Block().key()), Block*>;
static auto& graphs_of_pool = *new std::map<int64_t, int64_t>;

// Python reads and writes these.
extern "C" {
int64_t capacity, allocated, reserved, peak_allocated, peak_reserved;
int64_t allocations, failures, failing_allocation = -1;
int64_t capturing_pool, capturing_stream;
}

static void release_idle_segments() {
  std::lock_guard lock(mutex);
  std::erase_if(idle, [](const auto& entry) {
    Block* block = entry.second;
    if (block->before || block->after || graphs_of_pool[block->pool]) return false;
    munmap(block->start, block->size);
    reserved -= block->size;
    delete block;
    return true;
  });
}

[[noreturn]] static void run_out(size_t size) {
  failures++;
  C10_THROW_ERROR(OutOfMemoryError, str("CUDA out of memory. Tried to allocate ", size / MiB, " MiB, with ",
                                        allocated / MiB, " allocated and ", reserved / MiB, " reserved."));
}

static Block* new_segment(size_t size, int64_t pool, bool is_small) {
  size_t length = is_small ? 2 * MiB : size < 10 * MiB ? 20 * MiB : (size + 2 * MiB - 1) / (2 * MiB) * 2 * MiB;
  // CUDA cannot free anything during a capture.
  if (reserved + int64_t(length) > capacity && !capturing_pool) release_idle_segments();
  if (reserved + int64_t(length) > capacity) run_out(size);
  reserved += length;
  peak_reserved = std::max(peak_reserved, reserved);
  void* start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return new Block{static_cast<char*>(start), length, pool, current_stream, is_small, false, nullptr, nullptr};
}

static Block* best_fit(size_t size, int64_t pool, bool is_small) {
  auto entry = idle.lower_bound({pool, current_stream, is_small, size, nullptr});
  Block* block = entry == idle.end() ? nullptr : entry->second;
  if (!block || block->pool != pool || block->stream != current_stream || block->is_small != is_small) return nullptr;
  idle.erase(entry);
  return block;
}

static void cut(Block* block, size_t size) {
  size_t spare = block->size - size;
  if (block->is_small ? spare < 512 : spare <= MiB) return;
  auto rest = new Block{block->start + size, spare, block->pool, block->stream, block->is_small, false, block, block->after};
  if (block->after) block->after->before = rest;
  block->after = rest;
  block->size = size;
  idle[rest->key()] = rest;
}

static void absorb_next(Block* block) {
  Block* next = block->after;
  block->size += next->size;
  block->after = next->after;
  if (block->after) block->after->before = block;
  delete next;
}

static void free_block(void* context) {
  if (!context) return;
  std::lock_guard lock(mutex);
  auto block = static_cast<Block*>(context);
  allocated -= block->size;
  block->is_used = false;
  if (block->after && !block->after->is_used) {
    idle.erase(block->after->key());
    absorb_next(block);
  }
  if (block->before && !block->before->is_used) {
    block = block->before;
    idle.erase(block->key());
    absorb_next(block);
  }
  idle[block->key()] = block;
}

struct Caching final : Allocator {
  DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, nullptr, free_block, gpu};
    std::lock_guard lock(mutex);
    if (allocations++ == failing_allocation) run_out(size);
    size = (size + 511) / 512 * 512;
    int64_t pool = current_stream == capturing_stream ? capturing_pool : 0;
    Block* block = best_fit(size, pool, size <= MiB);
    if (!block) block = new_segment(size, pool, size <= MiB);
    cut(block, size);
    block->is_used = true;
    allocated += block->size;
    peak_allocated = std::max(peak_allocated, allocated);
    return {block->start, block, free_block, gpu};
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
static Caching caching;
REGISTER_ALLOCATOR(kCUDA, &caching)

using std::optional;

static at::Tensor empty(IntArrayRef sizes, optional<ScalarType> type, optional<Layout>, optional<Device>, optional<bool>,
                        optional<MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &caching, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(type), format);
}

static at::Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> type, optional<Layout>,
                                optional<Device>, optional<bool>) {
  auto keys = DispatchKeySet(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(sizes, strides, &caching, keys, dtype_or_default(type));
}

static void as_on_cpu(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

// These launch no kernel. Every other operator goes to Python.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  for (auto view : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to",
                    "set_.source_Tensor", "set_.source_Storage", "set_.source_Storage_storage_offset"})
    library.impl(view, torch::CppFunction::makeFromBoxedFunction<&as_on_cpu>());
}

extern "C" {
int64_t get_stream() { return current_stream; }
void set_stream(int64_t id) { current_stream = id; }
void empty_cache() { release_idle_segments(); }
void count_graphs(int64_t pool, int64_t change) { graphs_of_pool[pool] += change; }

// As FSDP frees a gathered weight and fills it again. The contents are lost.
void resize_storage(StorageImpl* storage, int64_t size) {
  storage->set_data_ptr_noswap(caching.allocate(size));
  storage->set_nbytes(size);
}
}

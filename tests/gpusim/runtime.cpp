// The CUDA runtime, as far as torch uses it. It runs no kernel: operators.cpp computes instead.
//
// A function that is missing here falls through to the real runtime, which finds no driver and
// returns an error. To add one, copy its signature from cuda_runtime_api.h.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "device.h"

using namespace gpusim;

namespace {

constexpr int kMostDevices = 64;
constexpr int kPinned = -1;  // in place of a device
constexpr size_t kAlignment = 512;

struct Block {
  size_t size;
  int device;
};

struct Memory {
  std::mutex mutex;
  std::map<char*, Block> blocks;
  size_t used[kMostDevices] = {};
};

Memory& memory() {
  static auto* the_memory = new Memory;  // torch frees blocks after static objects are gone
  return *the_memory;
}

// What the handles point to.
using EventHandle = std::shared_ptr<Mark>;
using GraphHandle = std::shared_ptr<Graph>;

std::atomic<bool> has_context[kMostDevices];
std::atomic<pid_t> initialised_by;
thread_local cudaError_t last_error = cudaSuccess;

size_t capacity() { return setting("SIM_GPU_MB", 4096) << 20; }

int device_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return setting("SIM_GPUS", 2);
  if (!*visible || *visible == '-') return 0;
  return 1 + std::count(visible, visible + strlen(visible), ',');
}

// `asking` is for the calls that wait for the device or ask how far it is.
cudaError_t status(bool asking = false) {
  if (!initialised_by) initialised_by = getpid();
  if (initialised_by != getpid()) return last_error = cudaErrorInitializationError;  // forked
  return failure_is_known(asking) ? last_error = cudaErrorAssert : cudaSuccess;
}

cudaError_t use_context(bool asking = false) {
  if (!has_context[current_device()].exchange(true) && setting("SIM_TRACE", 0)) {
    fprintf(stderr, "gpusim: pid %d opens a context on GPU %d\n", getpid(), current_device());
  }
  return status(asking);
}

cudaError_t unsupported(const char* what) {
  fprintf(stderr, "gpusim: %s is not simulated\n", what);
  return last_error = cudaErrorNotSupported;
}

// Nothing, for pageable memory.
std::optional<Block> block_of(const void* pointer) {
  std::lock_guard held(memory().mutex);
  auto found = memory().blocks.upper_bound((char*)pointer);
  if (found == memory().blocks.begin()) return std::nullopt;
  auto [start, block] = *--found;
  return (char*)pointer < start + block.size ? std::optional(block) : std::nullopt;
}

cudaError_t allocate(void** out, size_t size, int device) {
  std::lock_guard held(memory().mutex);
  if (device != kPinned) {
    if (memory().used[device] + size > capacity()) return last_error = cudaErrorMemoryAllocation;
    memory().used[device] += size;
  }
  *out = aligned_alloc(kAlignment, (size / kAlignment + 1) * kAlignment);
  memory().blocks[(char*)*out] = {size, device};
  return cudaSuccess;
}

EventHandle& mark_of(cudaEvent_t event) { return *reinterpret_cast<EventHandle*>(event); }

// Threads may record and query one event at once.
EventHandle load(cudaEvent_t event) { return std::atomic_load(&mark_of(event)); }

}  // namespace

#define USE_CONTEXT(...) \
  if (cudaError_t error = use_context(__VA_ARGS__)) return error

extern "C" {

// Devices and errors

cudaError_t cudaGetDeviceCount(int* count) {
  if (!(*count = device_count())) return cudaErrorNoDevice;
  return status() == cudaErrorInitializationError ? last_error : cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return last_error = cudaErrorInvalidDevice;
  current_device() = device;
  use_context();
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaPeekAtLastError() { return failure_is_known(false) ? cudaErrorAssert : last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, "Simulated GPU");
  properties->uuid.bytes[15] = properties->pciBusID = device;
  properties->totalGlobalMem = capacity();
  // The rest are an H100's.
  properties->major = 9;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = 49152;
  std::fill_n(properties->maxThreadsDim, 3, 1024);
  std::fill_n(properties->maxGridSize, 3, 65535);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  snprintf(id, size, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = nullptr;
  if (result) *result = cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  USE_CONTEXT();
  synchronize_device(current_device());
  return status(true);
}

// Memory

cudaError_t cudaMalloc(void** out, size_t size) {
  USE_CONTEXT();
  return allocate(out, size, current_device());
}

cudaError_t cudaHostAlloc(void** out, size_t size, unsigned) {
  USE_CONTEXT();
  return allocate(out, size, kPinned);
}

cudaError_t cudaFree(void* pointer) {
  if (cudaError_t error = cudaDeviceSynchronize()) return error;  // the real one waits too
  std::lock_guard held(memory().mutex);
  if (auto found = memory().blocks.extract((char*)pointer)) {
    auto [size, device] = found.mapped();
    if (device != kPinned) memory().used[device] -= size;
    free(pointer);
  }
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  std::lock_guard held(memory().mutex);
  memory().blocks[(char*)pointer] = {size, kPinned};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  std::lock_guard held(memory().mutex);
  memory().blocks.erase((char*)pointer);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  USE_CONTEXT();
  *total = capacity();
  *free = *total - memory().used[current_device()];
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(pointer);
  if (auto block = block_of(pointer)) {
    attributes->type = block->device == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(block->device, 0);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  USE_CONTEXT();
  if (!block_of(from)) {  // pageable memory is read at once
    run_in_order(stream, [to, staged = std::string((const char*)from, size)] {
      memcpy(to, staged.data(), staged.size());
    });
    return cudaSuccess;
  }
  run_in_order(stream, [=] { memmove(to, from, size); });
  return block_of(to) ? cudaSuccess : cudaStreamSynchronize(stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t size, cudaStream_t stream) {
  USE_CONTEXT();
  run_in_order(stream, [=] { memset(pointer, value, size); });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* pointer, int value, size_t size) {
  return cudaMemsetAsync(pointer, value, size, nullptr);
}

// Streams

cudaError_t cudaStreamCreate(cudaStream_t* out) {
  USE_CONTEXT();
  *out = static_cast<cudaStream_t>(create_stream());
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned) { return cudaStreamCreate(out); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int) {
  return cudaStreamCreate(out);
}

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  USE_CONTEXT(true);
  if (capture_of(stream)) return last_error = cudaErrorStreamCaptureUnsupported;
  return is_idle(stream) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  USE_CONTEXT();
  if (capture_of(stream)) return last_error = cudaErrorStreamCaptureUnsupported;
  synchronize(stream);
  return status(true);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  USE_CONTEXT();
  wait_on_stream(stream, load(event));
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  USE_CONTEXT();
  enqueue(stream, [=] { function(data); });
  return cudaSuccess;
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void* data,
                                  unsigned) {
  USE_CONTEXT();
  enqueue(stream, [=] { callback(stream, cudaSuccess, data); });
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreate(cudaEvent_t* out) {
  USE_CONTEXT();
  *out = reinterpret_cast<cudaEvent_t>(new EventHandle);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) { return cudaEventCreate(out); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &mark_of(event);
  return status();
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  USE_CONTEXT();
  std::atomic_store(&mark_of(event), record(stream));
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  USE_CONTEXT(true);
  auto mark = load(event);
  if (mark && mark->capture) return last_error = cudaErrorCapturedEvent;
  return is_reached(mark) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  USE_CONTEXT();
  wait_on_host(load(event));
  return status(true);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  auto first = load(start), last = load(end);
  if (!is_reached(first) || !is_reached(last)) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(last->at - first->at).count();
  return cudaSuccess;
}

// Graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  USE_CONTEXT();
  begin_capture(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* out) {
  *out = reinterpret_cast<cudaGraph_t>(new GraphHandle(end_capture(stream)));
  return status();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* out) {
  *out = capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return status();
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* out,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  if (id) *id = reinterpret_cast<uintptr_t>(capture_of(stream).get());
  return cudaStreamIsCapturing(stream, out);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = (*reinterpret_cast<GraphHandle*>(graph))->size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph,
                                          unsigned long long) {
  *out = reinterpret_cast<cudaGraphExec_t>(new GraphHandle(*reinterpret_cast<GraphHandle*>(graph)));
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  USE_CONTEXT();
  enqueue(stream, [graph = *reinterpret_cast<GraphHandle*>(executable)] {
    for (const Task& task : *graph) task();
  });
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete reinterpret_cast<GraphHandle*>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete reinterpret_cast<GraphHandle*>(executable);
  return cudaSuccess;
}

// Kernels. One that gets here would silently compute nothing, so it is an error.

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return unsupported("a raw kernel");
}

cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return unsupported("a raw kernel");
}

cudaError_t __cudaGetKernel(void**, const void*) { return cudaSuccess; }

// The few calls that torch makes to the driver. build.py writes stubs for all others.

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = has_context[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(1);
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }

}  // extern "C"

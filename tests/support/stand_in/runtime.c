// CUDA's runtime API, as torch and vLLM use it.
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "card.h"

#define ANSWER(target, value) return *(target) = (value), cudaSuccess

extern int cuGetProcAddress_v2(const char *, void **, int, uint64_t, void *);

// Errors

static __thread cudaError_t last_error;

static cudaError_t fail(cudaError_t error) { return last_error = error; }
cudaError_t cudaPeekAtLastError(void) { return last_error; }
const char *cudaGetErrorName(cudaError_t _) { return "cudaError"; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "a kernel's grid or block is empty or too large";
    case cudaErrorStreamCaptureUnsupported:
      return "the host waited for a stream that is being captured";
    default:
      return "a stand-in card refused the call";
  }
}

// Devices

cudaError_t cudaDriverGetVersion(int *version) { ANSWER(version, CUDA_OF_DRIVER); }
cudaError_t cudaRuntimeGetVersion(int *version) { ANSWER(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int *count) { return (*count = device_count()) ? cudaSuccess : fail(cudaErrorNoDevice); }
cudaError_t cudaGetDevice(int *device) { ANSWER(device, current_device); }
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr name, int _) { ANSWER(value, card_attribute(name)); }
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) { ANSWER(can, device != peer); }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return fail(cudaErrorInvalidDevice);
  ANSWER(&current_device, device);
}

#define OF(name) card_attribute(cudaDevAttr##name)

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = CARD_NAME,
      .totalGlobalMem = card_bytes(),
      .pciBusID = card_of(device),
      .major = OF(ComputeCapabilityMajor),
      .multiProcessorCount = OF(MultiProcessorCount),
      .warpSize = OF(WarpSize),
      .maxThreadsPerBlock = OF(MaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = OF(MaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = OF(MaxBlocksPerMultiprocessor),
      .maxThreadsDim = {OF(MaxBlockDimX), OF(MaxBlockDimY), OF(MaxBlockDimZ)},
      .maxGridSize = {OF(MaxGridDimX), OF(MaxGridDimY), OF(MaxGridDimZ)},
      .regsPerBlock = OF(MaxRegistersPerBlock),
      .regsPerMultiprocessor = OF(MaxRegistersPerMultiprocessor),
      .sharedMemPerBlock = OF(MaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = OF(MaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = OF(MaxSharedMemoryPerMultiprocessor),
      .l2CacheSize = OF(L2CacheSize),
      .memoryBusWidth = OF(GlobalMemoryBusWidth),
      .canMapHostMemory = OF(CanMapHostMemory),
      .unifiedAddressing = OF(UnifiedAddressing),
  };
  card_uuid(card_of(device), properties->uuid.bytes);
  return cudaSuccess;
}

// Streams and events

static cudaError_t wait_for(const Queue *queue) {
  if (is_capturing(queue)) return fail(cudaErrorStreamCaptureUnsupported);
  queue_wait(queue);
  return cudaSuccess;
}

static cudaError_t look_at(const Queue *queue) { return queue_is_done(queue) ? cudaSuccess : cudaErrorNotReady; }

cudaError_t cudaDeviceSynchronize(void) { return device_wait(), cudaSuccess; }
cudaError_t cudaStreamCreate(cudaStream_t *stream) { ANSWER(stream, (cudaStream_t)queue_new()); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned _) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned _, int rank) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamGetPriority(cudaStream_t _, int *priority) { ANSWER(priority, 0); }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; ANSWER(greatest, -5); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for(queue_of(stream)); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return look_at(queue_of(stream)); }
cudaError_t cudaEventCreate(cudaEvent_t *event) { ANSWER(event, (cudaEvent_t)queue_new()); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned _) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { ANSWER((Queue *)event, *queue_of(stream)); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned _) { return cudaEventRecord(e, s); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for((Queue *)event); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return look_at((Queue *)event); }

// Autotuners repeat a kernel for a fixed time, so a slow one keeps them short.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) { ANSWER(milliseconds, 50); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned _) {
  return queue_follow(queue_of(stream), (Queue *)event), cudaSuccess;
}

// Graphs

static char a_graph;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode _) {
  return capture_begin(queue_of(stream)), cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  capture_end(queue_of(stream));
  ANSWER(graph, (cudaGraph_t)&a_graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  ANSWER(status, is_capturing(queue_of(stream)) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *count) {
  if (id) *id = queue_of(stream)->capture;
  if (graph) *graph = (cudaGraph_t)&a_graph;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t _, cudaGraphNode_t *nodes, size_t *count) { ANSWER(count, 1); }

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long _) {
  ANSWER(executable, (cudaGraphExec_t)graph);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}

// Memory

static cudaError_t allocated(void *address) { return address ? cudaSuccess : fail(cudaErrorMemoryAllocation); }

cudaError_t cudaMalloc(void **address, size_t bytes) { return allocated(*address = allocate(bytes, false)); }
cudaError_t cudaMallocHost(void **address, size_t bytes) { return allocated(*address = allocate(bytes, true)); }
cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned _) { return cudaMallocHost(address, bytes); }
cudaError_t cudaFreeHost(void *address) { return release(address), cudaSuccess; }
cudaError_t cudaHostGetDevicePointer(void **on_card, void *on_host, unsigned _) { ANSWER(on_card, on_host); }

cudaError_t cudaFree(void *address) {
  if (address) device_wait(), release(address);
  return cudaSuccess;
}

// Only what cudaMalloc gave can be exported, and only another process that sees its card can open it.
typedef struct {
  pid_t process;
  int card;
  void *address;
} Exported;

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *address) {
  Exported exported = {getpid(), card_that_allocated(address), address};
  memcpy(memset(handle, 0, sizeof *handle), &exported, sizeof exported);
  return exported.card < 0 ? fail(cudaErrorInvalidValue) : cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void **address, cudaIpcMemHandle_t handle, unsigned _) {
  Exported exported;
  memcpy(&exported, &handle, sizeof exported);
  for (int device = 0; device < device_count() && exported.process != getpid(); device++)
    if (card_of(device) == exported.card) ANSWER(address, reserve_addresses(0));
  return fail(cudaErrorInvalidValue);
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t _) { return cudaEventCreate(event); }

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  memory_take(card_of(current_device), 0);  // asking makes a context
  *available = card_bytes() - memory_used(card_of(current_device));
  ANSWER(total, card_bytes());
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t bytes, enum cudaMemcpyKind _, cudaStream_t s) {
  return copy(target, source, bytes), cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t bytes, enum cudaMemcpyKind _) {
  return copy(target, source, bytes), wait_for(queue_of(NULL));
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
  enum cudaMemoryType host = is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  ANSWER(attributes, ((struct cudaPointerAttributes){.type = is_on_card(address) ? cudaMemoryTypeDevice : host,
                                                     .device = current_device,
                                                     .devicePointer = (void *)address,
                                                     .hostPointer = (void *)address}));
}

// Kernels. `kernel<<<grid, block>>>()` pushes its configuration, and the kernel's host stub pops it.

static __thread cudaLaunchConfig_t pushed;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  ANSWER(&pushed, ((cudaLaunchConfig_t){grid, block, shared, stream}));
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
  *grid = pushed.gridDim, *block = pushed.blockDim, *shared = pushed.dynamicSmemBytes;
  ANSWER(stream, pushed.stream);
}

cudaError_t cudaLaunchKernel(const void *_, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t s) {
  bool valid = is_valid_launch(grid.x, grid.y, grid.z, block.x * block.y * block.z);
  return valid ? cudaSuccess : fail(cudaErrorInvalidConfiguration);
}

cudaError_t __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t s) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, s);
}

void **__cudaRegisterFatBinary(void *_) {
  static void *handle[4];
  return handle;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *_) {
  ANSWER(attributes, ((struct cudaFuncAttributes){.maxThreadsPerBlock = 1024,
                                                  .maxDynamicSharedSizeBytes = 48 << 10,
                                                  .numRegs = 32,
                                                  .ptxVersion = 90,
                                                  .binaryVersion = 90}));
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *_, int threads, size_t shared) {
  ANSWER(blocks, 2);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared, unsigned _) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
  return cuGetProcAddress_v2(name, function, version, flags, status);
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDA_OF_DRIVER, flags, status);
}

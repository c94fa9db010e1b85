// CUDA's driver API, as Triton, torch's expandable segments and vLLM's sleep mode use it.
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "card.h"

#define ANSWER(target, value) return *(target) = (value), CUDA_SUCCESS

static CUcontext context_of(int device) { return (CUcontext)(uintptr_t)(0x100 + device); }

CUresult cuDriverGetVersion(int *version) { ANSWER(version, CUDA_OF_DRIVER); }
CUresult cuDeviceGetCount(int *count) { ANSWER(count, device_count()); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { ANSWER(device, ordinal); }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice _) { ANSWER(value, card_attribute(name)); }
CUresult cuDevicePrimaryCtxGetState(CUdevice _, unsigned *flags, int *active) { *flags = 0; ANSWER(active, 1); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { ANSWER(context, context_of(device)); }
CUresult cuCtxGetCurrent(CUcontext *context) { ANSWER(context, context_of(current_device)); }
CUresult cuCtxGetDevice(CUdevice *device) { ANSWER(device, current_device); }
CUresult cuCtxGetLimit(size_t *value, CUlimit _) { ANSWER(value, 1UL << 30); }
CUresult cuGetErrorName(CUresult _, const char **name) { ANSWER(name, "CUDA_ERROR"); }

CUresult cuGetErrorString(CUresult error, const char **text) {
  ANSWER(text, error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "a stand-in card refused the call");
}

// Kernels

CUresult cuModuleLoad(CUmodule *module, const char *path) { ANSWER(module, (CUmodule)malloc(1)); }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { ANSWER(module, (CUmodule)malloc(1)); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *_) { ANSWER(function, (void *)module); }
CUresult cuOccupancyMaxActiveClusters(int *count, CUfunction _, const CUlaunchConfig *config) { ANSWER(count, 64); }

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction _) {
  ANSWER(value, name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : name == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}

CUresult cuLaunchKernel(CUfunction _, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height,
                        unsigned depth, unsigned shared, CUstream stream, void **arguments, void **extra) {
  return is_valid_launch(x, y, z, width * height * depth) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **arguments, void **extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                        c->sharedMemBytes, c->hStream, arguments, extra);
}

// Memory

typedef struct {
  int card;
  size_t bytes;
} Pages;

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *_,
                                       CUmemAllocationGranularity_flags flags) {
  ANSWER(bytes, 2 << 20);
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) { return free_addresses((void *)start, bytes), CUDA_SUCCESS; }

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t _, CUdeviceptr wish, unsigned long long flags) {
  ANSWER(start, (CUdeviceptr)reserve_addresses(bytes));
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *properties,
                     unsigned long long _) {
  int card = card_of(properties->location.id);
  if (!memory_take(card, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  Pages *pages = malloc(sizeof *pages);
  *pages = (Pages){card, bytes};
  ANSWER(handle, (uintptr_t)pages);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Pages *pages = (Pages *)handle;
  memory_give_back(pages->card, pages->bytes);
  free(pages);
  return CUDA_SUCCESS;
}

// Another process's pages are counted there.
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *file,
                                        CUmemAllocationHandleType _) {
  ANSWER(handle, (uintptr_t)calloc(1, sizeof(Pages)));
}

CUresult cuMemExportToShareableHandle(void *file, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType kind,
                                      unsigned long long _) {
  if (kind != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return CUDA_ERROR_NOT_SUPPORTED;
  ANSWER((int *)file, open("/dev/null", O_RDONLY));
}

// Triton asks this of each argument, and so refuses a tensor in the host's own memory.
CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute name, CUdeviceptr address) {
  if (!is_on_card((void *)address) && !is_pinned((void *)address)) return CUDA_ERROR_INVALID_VALUE;
  if (name == CU_POINTER_ATTRIBUTE_DEVICE_POINTER || name == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
    ANSWER((CUdeviceptr *)answer, address);
  ANSWER((int *)answer, name == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL ? current_device : 0);
}

// Finding functions

static CUresult succeed(void) { return CUDA_SUCCESS; }

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  void *found = dlsym(driver, strcmp(name, "cuGetProcAddress") ? name : "cuGetProcAddress_v2");
  if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  ANSWER(function, found ? found : (void *)succeed);
}

// A library with a copy of the real runtime inside it asks for these, and must not go on without them.
CUresult cuGetExportTable(const void **table, const CUuuid *_) { return CUDA_ERROR_NOT_SUPPORTED; }

// NVML, through which Ray, vLLM and groupwise find cards without using them. Its header is in no wheel.
#include <stdio.h>

#include "card.h"

enum { SUCCESS, INVALID_ARGUMENT = 2 };
typedef struct {
  unsigned long long total, free, used;
} Memory;

#define ANSWER(target, value) return *(target) = (value), SUCCESS
#define TEXT(target, room, ...) return snprintf(target, room, __VA_ARGS__), SUCCESS

// A handle is the card's index plus 1.
int nvmlDeviceGetHandleByIndex_v2(unsigned card, uintptr_t *handle) {
  if (card >= (unsigned)card_count()) return INVALID_ARGUMENT;
  ANSWER(handle, card + 1);
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, uintptr_t *handle) {
  unsigned bus;
  return sscanf(id, "%*x:%x", &bus) == 1 ? nvmlDeviceGetHandleByIndex_v2(bus, handle) : INVALID_ARGUMENT;
}

int nvmlSystemGetDriverVersion(char *text, unsigned room) { TEXT(text, room, "580.95.05"); }
int nvmlSystemGetCudaDriverVersion(int *version) { ANSWER(version, CUDA_OF_DRIVER); }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { ANSWER(version, CUDA_OF_DRIVER); }
int nvmlDeviceGetCount_v2(unsigned *count) { ANSWER(count, card_count()); }
int nvmlDeviceGetName(uintptr_t _, char *text, unsigned room) { TEXT(text, room, CARD_NAME); }
int nvmlDeviceGetCudaComputeCapability(uintptr_t _, int *major, int *minor) { *minor = 0; ANSWER(major, 9); }
const char *nvmlErrorString(int _) { return "a stand-in card refused the call"; }

int nvmlDeviceGetUUID(uintptr_t handle, char *text, unsigned room) {
  TEXT(text, room, "GPU-00000000-0000-0000-0000-%012lx", handle);
}

// An H100 keeps this much for itself, which NVML counts and CUDA does not.
#define RESERVED_BYTES 492437504L

int nvmlDeviceGetMemoryInfo(uintptr_t handle, Memory *memory) {
  long used = memory_used(handle - 1);
  ANSWER(memory, ((Memory){card_bytes() + RESERVED_BYTES, card_bytes() - used, RESERVED_BYTES + used}));
}

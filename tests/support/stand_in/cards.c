// Which cards there are, and what an H100 says of itself.
#include <cuda.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "card.h"

__thread int current_device;

int card_count(void) { return atoi(getenv("STAND_IN_CARDS")); }
long card_bytes(void) { return atol(getenv("STAND_IN_BYTES")); }

// As in CUDA, the list ends at the first entry that names no card.
static int visible_cards(int cards[MAX_CARDS]) {
  const char *listed = getenv("CUDA_VISIBLE_DEVICES");
  int count = 0;
  if (!listed) {
    for (; count < card_count(); count++) cards[count] = count;
    return count;
  }
  for (char *end; count < card_count(); listed = end + (*end == ',')) {
    long card = strtol(listed, &end, 10);
    if (end == listed || card < 0 || card >= card_count()) break;
    cards[count++] = card;
  }
  return count;
}

int device_count(void) {
  int cards[MAX_CARDS];
  return visible_cards(cards);
}

int card_of(int device) {
  int cards[MAX_CARDS];
  return device < visible_cards(cards) ? cards[device] : 0;
}

void card_uuid(int card, char bytes[16]) {
  memset(bytes, 0, 16);
  bytes[15] = card + 1;
}

#define IS(name, value)            \
  case CU_DEVICE_ATTRIBUTE_##name: \
    return value

int card_attribute(int attribute) {
  switch (attribute) {
    IS(COMPUTE_CAPABILITY_MAJOR, 9);
    IS(MULTIPROCESSOR_COUNT, 132);
    IS(WARP_SIZE, 32);
    IS(MAX_THREADS_PER_BLOCK, 1024);
    IS(MAX_THREADS_PER_MULTIPROCESSOR, 2048);
    IS(MAX_BLOCKS_PER_MULTIPROCESSOR, 32);
    IS(MAX_BLOCK_DIM_X, 1024);
    IS(MAX_BLOCK_DIM_Y, 1024);
    IS(MAX_BLOCK_DIM_Z, 64);
    IS(MAX_GRID_DIM_X, INT32_MAX);
    IS(MAX_GRID_DIM_Y, UINT16_MAX);
    IS(MAX_GRID_DIM_Z, UINT16_MAX);
    IS(MAX_REGISTERS_PER_BLOCK, 64 << 10);
    IS(MAX_REGISTERS_PER_MULTIPROCESSOR, 64 << 10);
    IS(MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10);
    IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 << 10);
    IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 228 << 10);
    IS(L2_CACHE_SIZE, 50 << 20);
    IS(CLOCK_RATE, 1980000);
    IS(MEMORY_CLOCK_RATE, 2619000);
    IS(GLOBAL_MEMORY_BUS_WIDTH, 5120);
    IS(CAN_MAP_HOST_MEMORY, 1);
    IS(UNIFIED_ADDRESSING, 1);
    IS(COOPERATIVE_LAUNCH, 1);
    IS(CLUSTER_LAUNCH, 1);
    IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1);
    IS(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1);
    default:
      return 0;
  }
}

// Memory that all processes on these cards share. It starts as zeros.
void *shared_file(const char *name, size_t bytes, int *descriptor) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("STAND_IN_FOLDER"), name);
  int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  void *memory = ftruncate(file, bytes) ? MAP_FAILED : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) {
    perror(path);
    abort();
  }
  if (descriptor)
    *descriptor = file;
  else
    close(file);
  return memory;
}

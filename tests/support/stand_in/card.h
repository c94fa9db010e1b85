// What CUDA's driver, its runtime, NVML and NCCL have in common on a stand-in card.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CARD_NAME "NVIDIA H100 80GB HBM3"
#define CUDA_OF_DRIVER 13000
#define MAX_CARDS 8

// cards.c. A card is an index in the machine, and a device an index among those that the process sees.
extern __thread int current_device;
int card_count(void);
long card_bytes(void);
int device_count(void);
int card_of(int device);
int card_attribute(int attribute);
void card_uuid(int card, char bytes[16]);
void *shared_file(const char *name, size_t bytes, int *descriptor);

// memory.c
long memory_used(int card);
bool memory_take(int card, long bytes);
void memory_give_back(int card, long bytes);
void *reserve_addresses(size_t bytes);
void free_addresses(void *start, size_t bytes);
bool is_on_card(const void *address);
bool is_pinned(const void *address);
int card_that_allocated(const void *address);
void *allocate(size_t bytes, bool pinned);
void release(void *address);
void copy(void *target, const void *source, size_t bytes);

// queues.c. Kernels take no time, so a stream or an event waits for collectives alone.
#define MAX_COMMUNICATORS 128
typedef struct {
  uint32_t awaited[MAX_COMMUNICATORS];  // how many of each communicator's collectives
  uint64_t capture;                     // the graph that it is part of, or 0
} Queue;
extern long host_waits;
Queue *queue_new(void);
Queue *queue_of(const void *stream);
void queue_follow(Queue *queue, const Queue *earlier);
bool queue_is_done(const Queue *queue);
void queue_wait(const Queue *queue);
void device_wait(void);
void capture_begin(Queue *stream);
void capture_end(Queue *stream);
bool is_capturing(const Queue *queue);
int communicator_add(uint32_t (*finished)(void *), void *communicator);
void collective_add(Queue *stream, int communicator, uint32_t count);
bool is_valid_launch(unsigned x, unsigned y, unsigned z, unsigned threads);

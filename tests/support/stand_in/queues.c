// Streams, events and graph capture. The host waits for a collective until every rank has started it.
#include <stdlib.h>
#include <unistd.h>

#include "card.h"

long host_waits;

static struct {
  uint32_t (*finished)(void *);
  void *communicator;
} communicators[MAX_COMMUNICATORS];
static int communicator_count;
static Queue default_stream, whole_device;
static uint64_t captures, open_capture;

Queue *queue_new(void) { return calloc(1, sizeof(Queue)); }

// 0, 1 and 2 are CUDA's names for a default stream.
Queue *queue_of(const void *stream) { return (uintptr_t)stream <= 2 ? &default_stream : (Queue *)stream; }

void queue_follow(Queue *queue, const Queue *earlier) {
  for (int index = 0; index < communicator_count; index++)
    if (queue->awaited[index] < earlier->awaited[index]) queue->awaited[index] = earlier->awaited[index];
  if (is_capturing(earlier)) queue->capture = earlier->capture;
}

bool queue_is_done(const Queue *queue) {
  for (int index = 0; index < communicator_count; index++) {
    uint32_t awaited = queue->awaited[index];
    if (awaited && awaited > communicators[index].finished(communicators[index].communicator)) return false;
  }
  return true;
}

void queue_wait(const Queue *queue) {
  Queue until_now = *queue;
  __atomic_add_fetch(&host_waits, 1, __ATOMIC_RELAXED);
  while (!queue_is_done(&until_now)) usleep(1000);
}

void device_wait(void) { queue_wait(&whole_device); }

void capture_begin(Queue *stream) { stream->capture = open_capture = ++captures; }
void capture_end(Queue *stream) { stream->capture = open_capture = 0; }
bool is_capturing(const Queue *queue) { return queue->capture && queue->capture == open_capture; }

int communicator_add(uint32_t (*finished)(void *), void *communicator) {
  int index = __atomic_fetch_add(&communicator_count, 1, __ATOMIC_SEQ_CST);
  if (index >= MAX_COMMUNICATORS) abort();
  communicators[index].finished = finished;
  communicators[index].communicator = communicator;
  return index;
}

void collective_add(Queue *stream, int communicator, uint32_t count) {
  if (!is_capturing(stream)) stream->awaited[communicator] = whole_device.awaited[communicator] = count;
}

bool is_valid_launch(unsigned x, unsigned y, unsigned z, unsigned threads) {
  return x && y && z && threads && x <= INT32_MAX && y <= UINT16_MAX && z <= UINT16_MAX && threads <= 1024;
}

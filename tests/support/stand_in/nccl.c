// NCCL without data. Ranks wait for each other, and are refused if they share a card or disagree on a collective.
#include <nccl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "card.h"

#define REMEMBERED 1024  // a rank's latest collectives

typedef struct {
  atomic_int card;  // plus 1, once the rank has joined
  atomic_uint started;
  char calls[REMEMBERED][64];
} Member;

struct ncclComm {
  Member *members;  // shared between the ranks
  int rank, size, index;
  bool alone;
  atomic_bool ended;
};

static char last_error[256];

#define ANSWER(target, value) return *(target) = (value), ncclSuccess
#define REFUSE(...) return snprintf(last_error, sizeof last_error, __VA_ARGS__), ncclInvalidUsage

ncclResult_t ncclGetVersion(int *version) { ANSWER(version, NCCL_VERSION_CODE); }
ncclResult_t ncclCommCount(const ncclComm_t group, int *size) { ANSWER(size, group->size); }
ncclResult_t ncclCommUserRank(const ncclComm_t group, int *rank) { ANSWER(rank, group->rank); }
ncclResult_t ncclCommGetAsyncError(ncclComm_t _, ncclResult_t *error) { ANSWER(error, ncclSuccess); }
ncclResult_t ncclCommAbort(ncclComm_t group) { group->ended = true; return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t group) { return ncclCommAbort(group); }
const char *ncclGetErrorString(ncclResult_t _) { return last_error; }
const char *ncclGetLastError(ncclComm_t _) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  unsigned long number;
  if (getrandom(&number, sizeof number, 0) < 0) return ncclSystemError;
  *id = (ncclUniqueId){0};
  snprintf(id->internal, sizeof id->internal, "nccl-%lx", number);
  return ncclSuccess;
}

// How many collectives every rank has started.
static uint32_t finished(void *communicator) {
  ncclComm_t group = communicator;
  uint32_t least = UINT32_MAX;
  for (int rank = 0; rank < group->size && !group->alone && !group->ended; rank++)
    if (group->members[rank].started < least) least = group->members[rank].started;
  return least;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
  ncclComm_t group = *made = calloc(1, sizeof *group);
  group->rank = rank, group->size = size, group->alone = getenv("STAND_IN_ALONE");
  group->members = shared_file(id.internal, size * sizeof(Member), NULL);
  group->index = communicator_add(finished, group);
  int card = group->members[rank].card = card_of(current_device) + 1;
  for (int other = 0; other < size && !group->alone; other++) {
    while (!group->members[other].card) usleep(1000);
    if (other != rank && group->members[other].card == card)
      REFUSE("Duplicate GPU detected: ranks %d and %d are both on card %d", rank, other, card - 1);
  }
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank, ncclConfig_t *_) {
  return ncclCommInitRank(made, size, id, rank);
}

// Each rank publishes its call and then reads the others', so at least the last to arrive sees a difference.
static ncclResult_t start(const char *name, size_t count, int type, int root, ncclComm_t group, cudaStream_t stream) {
  Member *own = &group->members[group->rank];
  uint32_t number = own->started;
  while (number >= REMEMBERED && finished(group) <= number - REMEMBERED) usleep(1000);
  char *call = own->calls[number % REMEMBERED];
  snprintf(call, sizeof own->calls[0], "%s of %zu of type %d, root %d", name, count, type, root);
  own->started++;
  collective_add(queue_of(stream), group->index, number + 1);
  for (int rank = 0; rank < group->size; rank++) {
    char theirs[sizeof own->calls[0]];
    if (group->members[rank].started <= number) continue;
    memcpy(theirs, group->members[rank].calls[number % REMEMBERED], sizeof theirs);
    if (group->members[rank].started < number + REMEMBERED && strncmp(call, theirs, sizeof theirs))
      REFUSE("rank %d called %s, and rank %d %.63s", group->rank, call, rank, theirs);
  }
  return ncclSuccess;
}

#define BUFFERS const void *source, void *target, size_t count, ncclDataType_t type
#define PLACE ncclComm_t group, cudaStream_t stream
#define START(name, root) return start(name, count, type, root, group, stream)

ncclResult_t ncclAllGather(BUFFERS, PLACE) { START("all-gather", 0); }
ncclResult_t ncclAlltoAll(BUFFERS, PLACE) { START("all-to-all", 0); }
ncclResult_t ncclAllReduce(BUFFERS, ncclRedOp_t _, PLACE) { START("all-reduce", 0); }
ncclResult_t ncclReduceScatter(BUFFERS, ncclRedOp_t _, PLACE) { START("reduce-scatter", 0); }
ncclResult_t ncclReduce(BUFFERS, ncclRedOp_t _, int root, PLACE) { START("reduce", root); }
ncclResult_t ncclBroadcast(BUFFERS, int root, PLACE) { START("broadcast", root); }
ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, PLACE) { START("broadcast", root); }

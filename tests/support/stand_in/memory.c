// A card's memory is counted, over all living processes, and holds nothing: every value read from it is 0.
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "card.h"

#define CONTEXT_BYTES (512L << 20)  // what a process takes of a card by using it at all
#define MAX_PROCESSES 64
#define PAGE 4096UL
#define GRANULE (2UL << 20)
// Nothing is mapped here, so host code that touches a card's memory crashes, as it would with a real one.
#define FIRST_ADDRESS (16UL << 40)
#define LAST_ADDRESS (80UL << 40)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// A process owns a row of the ledger by a lock on one byte of its file, which ends with the process.
static long (*ledger)[MAX_CARDS];
static int ledger_file, own_row = -1;
static pid_t owner;

static struct flock lock_on(int row) { return (struct flock){.l_type = F_WRLCK, .l_start = row, .l_len = 1}; }

static void open_ledger(void) {
  if (!ledger) ledger = shared_file("memory", MAX_PROCESSES * sizeof *ledger, &ledger_file);
  if (owner != getpid()) owner = getpid(), own_row = -1;
}

static void claim_row(void) {
  for (int row = 0; own_row < 0; row++) {
    struct flock wanted = lock_on(row);
    if (row == MAX_PROCESSES) abort();
    if (fcntl(ledger_file, F_SETLK, &wanted) == 0) memset(ledger[own_row = row], 0, sizeof *ledger);
  }
}

static long sum_over_the_living(int card) {
  long used = 0;
  for (int row = 0; row < MAX_PROCESSES; row++) {
    struct flock held = lock_on(row);
    if (!ledger[row][card]) continue;
    if (row == own_row || (fcntl(ledger_file, F_GETLK, &held) == 0 && held.l_type != F_UNLCK)) used += ledger[row][card];
  }
  return used;
}

long memory_used(int card) {
  pthread_mutex_lock(&lock);
  open_ledger();
  long used = sum_over_the_living(card);
  pthread_mutex_unlock(&lock);
  return used;
}

bool memory_take(int card, long bytes) {
  pthread_mutex_lock(&lock);
  open_ledger();
  claim_row();
  if (!ledger[own_row][card]) ledger[own_row][card] = CONTEXT_BYTES;
  bool fits = sum_over_the_living(card) + bytes <= card_bytes();
  if (fits) ledger[own_row][card] += bytes;
  pthread_mutex_unlock(&lock);
  return fits;
}

void memory_give_back(int card, long bytes) {
  pthread_mutex_lock(&lock);
  if (owner == getpid() && own_row >= 0) ledger[own_row][card] -= bytes;
  pthread_mutex_unlock(&lock);
}

// An expandable segment reserves more than a card's worth, and torch makes it anew each time that it has emptied it.
static struct {
  void *start;
  size_t bytes;
} freed[64];

void free_addresses(void *start, size_t bytes) {
  pthread_mutex_lock(&lock);
  for (int index = 0; start && index < 64; index++)
    if (!freed[index].start) freed[index].start = start, freed[index].bytes = bytes, start = NULL;
  pthread_mutex_unlock(&lock);
}

void *reserve_addresses(size_t bytes) {
  static uintptr_t next = FIRST_ADDRESS;
  void *reused = NULL;
  pthread_mutex_lock(&lock);
  for (int index = 0; !reused && index < 64; index++)
    if (freed[index].bytes == bytes) reused = freed[index].start, freed[index].start = NULL;
  pthread_mutex_unlock(&lock);
  if (reused) return reused;
  uintptr_t start = __atomic_fetch_add(&next, (bytes / GRANULE + 1) * GRANULE, __ATOMIC_RELAXED);
  if (start + bytes > LAST_ADDRESS) abort();
  return (void *)start;
}

bool is_on_card(const void *address) { return (uintptr_t)address >= FIRST_ADDRESS && (uintptr_t)address < LAST_ADDRESS; }

typedef struct Block {
  char *start;
  size_t bytes;
  int card;
  struct Block *next;
} Block;
static Block *on_cards, *on_host;

static Block **find(const void *address) {
  Block **link = is_on_card(address) ? &on_cards : &on_host;
  while (*link && (size_t)((char *)address - (*link)->start) >= (*link)->bytes) link = &(*link)->next;
  return link;
}

bool is_pinned(const void *address) {
  pthread_mutex_lock(&lock);
  bool found = !is_on_card(address) && *find(address);
  pthread_mutex_unlock(&lock);
  return found;
}

// -1 unless it is from cudaMalloc.
int card_that_allocated(const void *address) {
  pthread_mutex_lock(&lock);
  int card = is_on_card(address) && *find(address) ? (*find(address))->card : -1;
  pthread_mutex_unlock(&lock);
  return card;
}

void *allocate(size_t bytes, bool pinned) {
  int card = card_of(current_device);
  bytes += !bytes;
  if (!pinned && !memory_take(card, bytes)) return NULL;
  char *start = pinned ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                       : reserve_addresses(bytes);
  if (start == MAP_FAILED) return NULL;
  Block *block = malloc(sizeof *block), **list = pinned ? &on_host : &on_cards;
  pthread_mutex_lock(&lock);
  *block = (Block){start, bytes, card, *list};
  *list = block;
  pthread_mutex_unlock(&lock);
  return start;
}

void release(void *address) {
  pthread_mutex_lock(&lock);
  Block **link = find(address), *block = *link;
  if (block) *link = block->next;
  pthread_mutex_unlock(&lock);
  if (block && is_on_card(address)) memory_give_back(block->card, block->bytes);
  if (block && !is_on_card(address)) munmap(block->start, block->bytes);
  free(block);
}

// Whole pages of a large target are dropped, so that a full-size model's zeros take none of the host's memory.
static void fill_with_zeros(char *target, size_t bytes) {
  size_t before = -(uintptr_t)target % PAGE, whole = bytes > GRANULE ? (bytes - before) / PAGE * PAGE : 0;
  if (whole && madvise(target + before, whole, MADV_DONTNEED) == 0) {
    memset(target, 0, before);
    memset(target + before + whole, 0, bytes - before - whole);
  } else {
    memset(target, 0, bytes);
  }
}

void copy(void *target, const void *source, size_t bytes) {
  if (is_on_card(target)) return;
  if (is_on_card(source))
    fill_with_zeros(target, bytes);
  else
    memmove(target, source, bytes);
}

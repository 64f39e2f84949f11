// A stand-in for NCCL that moves no data, and notes the first rule of the guide that its caller breaks.
// Like the real library it does each operation after the call has returned: here, at the third poll.
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { kSuccess = 0, kRemoteError = 6, kInProgress = 7 };

typedef struct Comm {
  int polls_left, failed, finalized, gone;
  char pending[32];
  struct Comm *child, **child_out;  // of a split that is under way
} Comm;

typedef struct {
  size_t size;
  unsigned magic, version;
  int blocking, cluster, min_ctas, max_ctas;
  const char* net;
  int split_share;
} Config;

static char events[4096], stalls[32], fails[32];
static const char* broken_rule = "";
static atomic_int inside, lost, aborts;
static __thread int depth;
static __thread Comm* grouped;

static void require(int holds, const char* rule) {
  if (!holds && !*broken_rule) broken_rule = rule;
}

static void note(const char* event) { sprintf(events + strlen(events), "%s%s", *events ? " " : "", event); }

static void enter(Comm* c) {
  require(atomic_fetch_add(&inside, 1) == depth, "two threads are inside the library");
  require(!c || !c->gone, "a communicator is used after it was freed");
  usleep(100);
}

static int leave(int result) {
  atomic_fetch_sub(&inside, 1);
  return result;
}

static int begin(Comm* c, const char* operation) {
  require(!c->polls_left && !c->child, "an operation begins while another is in progress");
  require(!c->failed && !c->finalized, "an operation begins on a failed or finalized communicator");
  strcpy(c->pending, operation);
  c->polls_left = strcmp(operation, stalls) ? 3 : INT_MAX;
  return kInProgress;
}

static void hand_over(Comm* parent) {
  if (parent->child) __atomic_store_n(parent->child_out, parent->child, __ATOMIC_RELEASE);
  parent->child = NULL;
}

int ncclCommGetAsyncError(Comm* c, int* state) {
  enter(c);
  if (c->child && --c->child->polls_left == 1) hand_over(c);
  if (c->polls_left && !--c->polls_left) {
    c->failed = !strcmp(c->pending, fails);
    if (!c->failed) note(c->pending);
  }
  c->failed |= lost;
  *state = c->failed ? kRemoteError : c->polls_left ? kInProgress : kSuccess;
  return leave(kSuccess);
}

int ncclCommInitRankScalable(Comm** out, int size, int rank, int ids, void* id, Config* config) {
  enter(NULL);
  require(config && config->magic == 0xcafebeef && config->size == sizeof(Config) && config->blocking == 0, "the communicator blocks");
  require(config && config->cluster == INT_MIN && config->max_ctas == INT_MIN && !config->net && config->split_share == INT_MIN, "a setting has lost its default");
  return leave(begin(*out = calloc(1, sizeof(Comm)), "init"));
}

// The real one also reports success, and leaves the new handle null for now.
int ncclCommSplit(Comm* c, int color, int key, Comm** out, Config* config) {
  enter(c);
  require(!c->polls_left && !config, "a split is early, or does not take its parent's config");
  begin(c->child = calloc(1, sizeof(Comm)), "split");
  c->child_out = out;
  return leave(kSuccess);
}

int ncclAllReduce(void* in, void* out, size_t n, int type, int op, Comm* c, void* stream) { return enter(c), leave(begin(c, "all_reduce")); }
int ncclReduceScatter(void* in, void* out, size_t n, int type, int op, Comm* c, void* stream) { return enter(c), leave(begin(c, "reduce_scatter")); }
int ncclAllGather(void* in, void* out, size_t n, int type, Comm* c, void* stream) { return enter(c), leave(begin(c, "all_gather")); }

int ncclSend(void* data, size_t n, int type, int peer, Comm* c, void* stream) {
  enter(grouped = c);
  require(depth, "a send or a receive is not in a group");
  return leave(kSuccess);
}
int ncclRecv(void* data, size_t n, int type, int peer, Comm* c, void* stream) { return ncclSend(data, n, type, peer, c, stream); }

int ncclGroupStart(void) {
  enter(grouped = NULL);
  ++depth;
  return kSuccess;
}

int ncclGroupEnd(void) {
  require(depth--, "a group ends on another thread than it began on");
  return leave(grouped ? begin(grouped, "exchange") : kSuccess);
}

int ncclCommFinalize(Comm* c) {
  enter(c);
  begin(c, "finalize");
  c->finalized = 1;
  return leave(kInProgress);
}

int ncclCommDestroy(Comm* c) {
  enter(c);
  require(c->finalized && !c->polls_left && !c->failed, "a communicator is destroyed before it is finalized");
  c->gone = 1;
  note("destroy");
  return leave(kSuccess);
}

int ncclCommAbort(Comm* c) {
  enter(c);
  require(depth, "an abort waits for its own kernels before the other communicators know of it");
  c->gone = 1;
  hand_over(c);
  note("abort");
  ++aborts;
  return leave(kSuccess);
}

int ncclGetVersion(int* version) { return *version = 22304, kSuccess; }
int ncclGetUniqueId(void* id) { return kSuccess; }
const char* ncclGetErrorString(int code) { return "a remote process exited"; }
const char* ncclGetLastError(Comm* c) { return ""; }

// mockReset names an operation that is never to end, and one that is to fail.
void mockReset(const char* stall, const char* fail) {
  strcpy(stalls, stall), strcpy(fails, fail);
  *events = lost = aborts = 0;
  broken_rule = "";
}
void mockLoseRank(void) { lost = 1; }
int mockAborts(void) { return aborts; }
const char* mockEvents(void) { return events; }
const char* mockBrokenRule(void) { return broken_rule; }

// About the floor for an all-reduce between two processes: no matching, no checks, no sleeping.
// Usage: bare_loop shm|tcp BYTES...
//
// It starts its own second rank, and reports the time on the first rank's clock.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "method.h"

// A rank writes AHEAD chunks beyond the one it reads, so it leads the other's reading by at most
// 2 * AHEAD + 2 chunks. With more slots than that, none needs to be handed back.
enum { CHUNK = 64 << 10, SLOTS = 8, AHEAD = 2, SMALL = 56, TCP_CHUNK = 512 << 10 };
enum { SECONDS_TO_LIVE = 120 };

typedef struct {
  _Alignas(128) _Atomic long sequence;
  char small[SMALL];  // shares the sequence number's cache line
  _Alignas(128) char large[CHUNK];
} Slot;

static Slot (*slots)[SLOTS];
static int rank, peer;

static void require(int succeeded, const char *what) {
  if (!succeeded) perror(what), exit(1);
}

static long min(long a, long b) { return a < b ? a : b; }

static void add(void *restrict into, const void *restrict from, long bytes) {
  for (long i = 0; i < bytes / 4; i++) ((float *)into)[i] += ((const float *)from)[i];
}

static char *payload(Slot *slot, long length) {
  return length <= SMALL ? slot->small : slot->large;
}

static void over_shm(char *data, long bytes) {
  static long base;
  long chunks = (bytes + CHUNK - 1) / CHUNK;
  for (long out = 0, in = -AHEAD; in < chunks; out++, in++) {
    if (out < chunks) {
      long length = min(bytes - out * CHUNK, CHUNK);
      Slot *slot = &slots[rank][(base + out) % SLOTS];
      memcpy(payload(slot, length), data + out * CHUNK, length);
      atomic_store_explicit(&slot->sequence, base + out + 1, memory_order_release);
    }
    if (in >= 0) {
      long length = min(bytes - in * CHUNK, CHUNK);
      Slot *slot = &slots[1 - rank][(base + in) % SLOTS];
      while (atomic_load_explicit(&slot->sequence, memory_order_acquire) != base + in + 1) {}
      add(data + in * CHUNK, payload(slot, length), length);
    }
  }
  base += chunks;
}

static long moved(long result) { return result > 0 ? result : 0; }

// Adds each chunk while it is still in cache.
static void over_tcp(char *data, long bytes) {
  static _Alignas(64) char arrived[TCP_CHUNK];
  for (long at = 0; at < bytes; at += TCP_CHUNK) {
    long length = min(bytes - at, TCP_CHUNK), out = 0, in = 0;
    while (out < length || in < length) {
      if (out < length) out += moved(send(peer, data + at + out, length - out, MSG_DONTWAIT));
      if (in < length) in += moved(recv(peer, arrived + in, length - in, MSG_DONTWAIT));
    }
    add(data + at, arrived, length);
  }
}

// Gives each rank one of the first two CPUs that the program may use.
static void pin(void) {
  cpu_set_t cpus;
  require(sched_getaffinity(0, sizeof cpus, &cpus) == 0, "sched_getaffinity");
  for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
    if (CPU_ISSET(cpu, &cpus) && seen++ != rank) CPU_CLR(cpu, &cpus);
  require(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "each rank needs a CPU of its own");
}

static void start_two_ranks(void) {
  slots = mmap(NULL, 2 * sizeof *slots, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  require(slots != MAP_FAILED, "mmap");

  struct sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  struct sockaddr *address = (struct sockaddr *)&loopback;
  socklen_t size = sizeof loopback;
  int listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0), on = 1;
  require(bind(listener, address, size) == 0 && listen(listener, 1) == 0, "listen");
  require(getsockname(listener, address, &size) == 0, "getsockname");
  require(connect(client, address, size) == 0, "connect");

  pid_t child = fork();
  require(child >= 0, "fork");
  rank = child == 0;
  // Neither rank may spin for ever if the other dies.
  alarm(SECONDS_TO_LIVE);
  if (rank == 1) prctl(PR_SET_PDEATHSIG, SIGKILL);
  pin();
  peer = rank ? client : accept(listener, NULL, NULL);
  require(setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "setsockopt");
}

static void measure(void (*all_reduce)(char *, long), long count) {
  long bytes = count * 4;
  float *data = malloc(bytes), nothing = 0;
  require(data != NULL, "malloc");

  for (long i = 0; i < count; i++) data[i] = (rank + 1) * (i % 97);
  all_reduce((char *)data, bytes);
  for (long i = 0; i < count; i++)
    if (data[i] != 3 * (i % 97)) fprintf(stderr, "wrong sum at element %ld\n", i), exit(1);

  int calls = calls_per_batch(bytes);
  double batches[BATCHES];
  for (int batch = 0; batch < BATCHES; batch++) {
    fill(data, count, rank);
    over_shm((char *)&nothing, sizeof nothing);  // a barrier
    double start = now_us();
    for (int i = 0; i < calls; i++) all_reduce((char *)data, bytes);
    batches[batch] = (now_us() - start) / calls;
  }
  if (rank == 0) print_median(bytes, batches);
  free(data);
}

int main(int argc, char **argv) {
  const char *transport = argc > 1 ? argv[1] : "";
  int shm = strcmp(transport, "shm") == 0;
  if (!shm && strcmp(transport, "tcp") != 0) {
    fprintf(stderr, "usage: bare_loop shm|tcp BYTES...\n");
    return 2;
  }
  start_two_ranks();
  for (int arg = 2; arg < argc; arg++) measure(shm ? over_shm : over_tcp, atol(argv[arg]) / 4);
  if (rank == 0) wait(NULL);
}

// Times an MPI collective on f32. Usage: mpirun ... mpi COLLECTIVE BYTES...
//
// A size is that of the largest buffer on a rank, as nccl-tests counts it. It is rounded down to
// whole elements, for each rank if the buffer is split among them, but never to none.
#include <mpi.h>
#include <string.h>

#include "method.h"

static void all_reduce(float *data, float *unused, int count) {
  MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void broadcast(float *data, float *unused, int count) {
  MPI_Bcast(data, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
}

static void all_gather(float *input, float *output, int count) {
  MPI_Allgather(input, count, MPI_FLOAT, output, count, MPI_FLOAT, MPI_COMM_WORLD);
}

static void reduce_scatter(float *input, float *output, int count) {
  MPI_Reduce_scatter_block(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void all_to_all(float *input, float *output, int count) {
  MPI_Alltoall(input, count, MPI_FLOAT, output, count, MPI_FLOAT, MPI_COMM_WORLD);
}

static void barrier(float *input, float *output, int count) { MPI_Barrier(MPI_COMM_WORLD); }

typedef struct {
  const char *name;
  void (*call)(float *input, float *output, int count);
  // How many blocks of `count` elements the largest buffer holds.
  enum { NO_DATA, ONE_BLOCK, BLOCK_PER_RANK } shape;
} Collective;

static const Collective COLLECTIVES[] = {
    {"all-reduce", all_reduce, ONE_BLOCK},
    {"broadcast", broadcast, ONE_BLOCK},
    {"all-gather", all_gather, BLOCK_PER_RANK},
    {"reduce-scatter", reduce_scatter, BLOCK_PER_RANK},
    {"all-to-all", all_to_all, BLOCK_PER_RANK},
    {"barrier", barrier, NO_DATA},
    {NULL},
};

static const Collective *find(const char *name) {
  for (const Collective *c = COLLECTIVES; c->name; c++)
    if (strcmp(c->name, name) == 0) return c;
  fprintf(stderr, "usage: mpi COLLECTIVE BYTES..., where COLLECTIVE is one of:");
  for (const Collective *c = COLLECTIVES; c->name; c++) fprintf(stderr, " %s", c->name);
  fprintf(stderr, "\n");
  exit(2);
}

static void measure(const Collective *collective, long asked, int rank, int size) {
  long blocks = collective->shape == NO_DATA ? 0 : collective->shape == ONE_BLOCK ? 1 : size;
  long count = blocks && asked / 4 >= blocks ? asked / 4 / blocks : 1;
  long bytes = blocks * count * 4;
  float *input = malloc(bytes), *output = malloc(bytes);
  if (bytes && !(input && output)) perror("malloc"), exit(1);

  int calls = calls_per_batch(bytes);
  double batches[BATCHES];
  for (int batch = 0; batch < BATCHES; batch++) {
    fill(input, bytes / 4, rank);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = now_us();
    for (int i = 0; i < calls; i++) collective->call(input, output, count);
    double mine = (now_us() - start) / calls;
    MPI_Allreduce(&mine, &batches[batch], 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  }
  if (rank == 0) print_median(bytes, batches);
  free(input);
  free(output);
}

int main(int argc, char **argv) {
  const Collective *collective = find(argc > 1 ? argv[1] : "");
  int rank, size;
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  for (int arg = 2; arg < argc; arg++) measure(collective, atol(argv[arg]), rank, size);
  MPI_Finalize();
}

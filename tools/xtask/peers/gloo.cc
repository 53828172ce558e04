// Times Gloo's all-reduce over loopback TCP. Usage: tenon run ... gloo MODE EMPTY_FOLDER BYTES...
//
// Mode "default" is the function that PyTorch calls. "sync" and "poll" are the halving-doubling
// class on synchronous pairs, blocking or busy-polling, which are Gloo's fastest settings.
#include <gloo/allreduce.h>
#include <gloo/allreduce_halving_doubling.h>
#include <gloo/barrier.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/rendezvous/prefix_store.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "method.h"

namespace {

using World = std::shared_ptr<gloo::rendezvous::Context>;
using Reduce = void (*)(void *, const void *, const void *, size_t);

template <typename T>
void all_reduce(const World &world, T *data, size_t count, Reduce reduce) {
  gloo::AllreduceOptions options(world);
  options.setOutput(data, count);
  options.setReduceFunction(reduce);
  gloo::allreduce(options);
}

void barrier(const World &world) {
  gloo::BarrierOptions options(world);
  gloo::barrier(options);
}

// Synchronous pairs cannot run the functions above, so `control` has pairs of its own.
void measure(const std::string &mode, long bytes, const World &world, const World &control) {
  std::vector<float> data(bytes / 4);
  std::unique_ptr<gloo::Algorithm> algorithm;
  if (mode != "default") {
    for (int peer = 0; peer < world->size; peer++)
      if (peer != world->rank) world->getPair(peer)->setSync(true, mode == "poll");
    algorithm = std::make_unique<gloo::AllreduceHalvingDoubling<float>>(
        world, std::vector<float *>{data.data()}, data.size());
  }

  // A small call can take milliseconds here, so batches are shorter than the other drivers'.
  int calls = std::max(4, calls_per_batch(bytes) / 3);
  double batches[BATCHES];
  for (double &batch : batches) {
    fill(data.data(), data.size(), world->rank);
    barrier(control);
    double start = now_us();
    for (int i = 0; i < calls; i++)
      algorithm ? algorithm->run() : all_reduce(world, data.data(), data.size(), gloo::sum<float>);
    batch = (now_us() - start) / calls;
    all_reduce(control, &batch, 1, gloo::max<double>);
  }
  if (world->rank == 0) print_median(bytes, batches);
  barrier(control);
}

}  // namespace

int main(int argc, char **argv) {
  const char *rank = getenv("RANK"), *size = getenv("WORLD_SIZE");
  std::string mode = argc > 2 ? argv[1] : "";
  if (!rank || !size || (mode != "default" && mode != "sync" && mode != "poll")) {
    fprintf(stderr, "usage: tenon run -n N gloo default|sync|poll EMPTY_FOLDER BYTES...\n");
    return 2;
  }
  auto device = gloo::transport::tcp::CreateDevice(gloo::transport::tcp::attr("127.0.0.1"));
  gloo::rendezvous::FileStore files(argv[2]);
  auto join = [&](const std::string &name) {
    gloo::rendezvous::PrefixStore store(name, files);
    auto world = std::make_shared<gloo::rendezvous::Context>(atoi(rank), atoi(size));
    world->connectFullMesh(store, device);
    return world;
  };
  World control = join("control");
  for (int arg = 3; arg < argc; arg++)
    measure(mode, atol(argv[arg]), join(std::to_string(arg)), control);
}

// Kernels for the tests of the stand-in's rules. Only the stores of a source that includes the
// channel's header can be delayed.

#include "channel.cuh"

using namespace tenon;

struct Parameters {
  u64* words;
  u64 a, b, c;
};

TENON_INLINE void await(const u64* word) {
  while (load_acquire(word) == 0) pause();
}

extern "C" __global__ void __launch_bounds__(512, 1) append_digit(Parameters p) {
  if (threadIdx.x == 0 && blockIdx.x == 0) *p.words = 10 * *p.words + p.a;
}

extern "C" __global__ void await_word(Parameters p) { await(p.words); }

// The real compilers see 100 bytes of static shared memory, which the stand-in reads from their
// output.
extern "C" __global__ void use_static_shared(Parameters p) {
#if defined(__CUDACC_RTC__) || defined(__HIPCC_RTC__)
  __shared__ volatile u8 bytes[100];
  bytes[p.a] = 1;
  *p.words = bytes[p.b];
#endif
}

// Each lane of one warp takes its turn, and passes it on inside its loop or, if `a`, after it.
// Word 1 counts the lanes that gave up.
extern "C" __global__ void take_turns(Parameters p) {
  int polls = 0;
  bool has_turn = false;
  // Stands for the lanes' arriving together: each is in the loop before any can leave it.
  bool has_entered = false;
  repeat_until([&] {
    if (!has_entered) atomic_add(&p.words[2], u64(1));
    has_entered = true;
    has_turn = load_acquire(&p.words[2]) == WARP && load_acquire(p.words) == threadIdx.x;
    if (has_turn && !p.a) store_release(p.words, threadIdx.x + 1);
    if (!has_turn) pause();
    return has_turn || ++polls == 500;
  });
  if (has_turn && p.a) store_release(p.words, threadIdx.x + 1);
  if (!has_turn) atomic_add(&p.words[1], u64(1));
}

struct Trio {
  u64 words[3];
};

// Block 0 passes block 1 a message, with a flag that orders nothing. Thread `a` stores the message
// in several ways, step `b` follows, and thread 0 makes release `c` before it raises the flag.
extern "C" __global__ void pass_a_message(Parameters p) {
  enum { MESSAGE, SEEN = 8, READ_BACK, STORED, FLAG, ANSWER, OTHER };
  enum { NO_STEP, SHUFFLE, SYNCWARP, SYNCTHREADS };
  enum { NO_RELEASE, FENCE, STORE_RELEASE };
  u64* message = &p.words[MESSAGE];
  const auto count_arrived = [&] {
    u64 count = 0;
    for (int i = 0; i < 8; i++) count += message[i] != 0;
    return count;
  };

  if (blockIdx.x == 1) {
    if (threadIdx.x != 0) return;
    await(&p.words[FLAG]);
    p.words[SEEN] = count_arrived();
    return store_release(&p.words[ANSWER], 1);
  }
  if (threadIdx.x == p.a) {
    store16(message, {{1, 1, 1, 1}});
    message[2] = 1;
    reinterpret_cast<u8*>(message + 3)[5] = 1;
    reinterpret_cast<float*>(message + 4)[1] = 1;
    *reinterpret_cast<Trio*>(message + 5) = {{1, 1, 1}};
    pause();
    p.words[READ_BACK] = count_arrived();
    atomic_add(&p.words[STORED], u64(1));
  }
  if (p.b == SHUFFLE) shuffle(0, 0);
  if (p.b == SYNCWARP) sync_warp();
  if (p.b == SYNCTHREADS) __syncthreads();
  if (threadIdx.x != 0) return;
  await(&p.words[STORED]);
  if (p.c == FENCE) fence();
  if (p.c == STORE_RELEASE) store_release(&p.words[OTHER], 1);
  // The block ends here, which is no release either.
  atomic_add(&p.words[FLAG], u64(1));
}

// Stores a message and then a flag, both plainly, and waits for an answer.
extern "C" __global__ void raise_a_plain_flag(Parameters p) {
  for (u64 i = 0; i < p.a; i++) p.words[2 + i] = 1;
  pause();
  p.words[0] = 1;
  await(&p.words[1]);
}

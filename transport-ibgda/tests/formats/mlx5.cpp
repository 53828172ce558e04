// Every expectation here is made with the structs, constants and setters of the installed header.

#include <infiniband/mlx5dv.h>

#include "mlx5.cuh"
#include "fixture.h"

struct Expected {
  mlx5_wqe_ctrl_seg control;
  mlx5_wqe_raddr_seg remote;
  union {
    mlx5_wqe_data_seg data;
    mlx5_wqe_inl_data_seg word;
  };
};

Expected expected(u64 number, bool is_word, bool signalled) {
  Expected e{};
  mlx5dv_set_ctrl_seg(&e.control, number, MLX5_OPCODE_RDMA_WRITE, 0, QUEUE,
                      signalled ? MLX5_WQE_CTRL_CQ_UPDATE : 0, sizeof e / 16, 0, 0);
  e.remote = {htobe64(TARGET + 0x2728), htobe32(TARGET_KEY), 0};
  if (is_word) {
    e.word.byte_count = htobe32(8 | MLX5_INLINE_SEG);
    memcpy(reinterpret_cast<char*>(&e) + offsetof(Expected, word) + sizeof e.word, &WORD, 8);
  } else {
    mlx5dv_set_data_seg(&e.data, 0x1234, SOURCE_KEY, SOURCE + 0x1718);
  }
  return e;
}

void requests(u64 number, bool is_word) {
  Fixture b(64, number);
  expect(is_word ? b.write() : b.put());
  Expected e = expected(number, is_word, true);
  char* slot = b.requests + number % DEPTH * MLX5_SEND_WQE_BB;
  expect(memcmp(slot, &e, sizeof e) == 0);
  expect(memcmp(&b.doorbell, &e, 8) == 0);
  u32* record = reinterpret_cast<u32*>(b.extra);
  expect(record[MLX5_SND_DBR] == htobe32((number + 1) & 0xffff) && record[MLX5_RCV_DBR] == 0);

  card::encode(b.queue, {number}, {TARGET + 0x2728, is_word ? WORD : SOURCE + 0x1718, TARGET_KEY,
                                  SOURCE_KEY, is_word ? 8u : 0x1234u, is_word}, false);
  e = expected(number, is_word, false);
  expect(memcmp(slot, &e, sizeof e) == 0);
}

void completions(u32 bytes, u64 read) {
  Fixture b(bytes, 0xffff, read);
  auto entry = [&](u64 number) {
    return reinterpret_cast<mlx5_cqe64*>(b.completions + (number % DEPTH + 1) * bytes) - 1;
  };
  auto set = [&](u64 number, int opcode, bool owned) {
    entry(number)->op_own = opcode << 4;
    mlx5dv_set_cqe_owner(entry(number), (number / DEPTH + !owned) % 2);
  };
  for (u64 number = read; number < read + DEPTH; number++) set(number, MLX5_CQE_INVALID, true);
  expect(b.put() && !b.flush() && !b.peer_status.failure);
  entry(read)->wqe_counter = htobe16(0xffff);
  set(read, MLX5_CQE_REQ, false);
  expect(!b.flush());
  set(read, MLX5_CQE_REQ, true);
  expect(b.flush() && b.queue.completed == 0x10000);
  expect(b.cq_doorbell == htobe32((read + 1) & 0xffffff));

  reinterpret_cast<mlx5_err_cqe*>(entry(read + 1))->syndrome = MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
  set(read + 1, MLX5_CQE_REQ_ERR, true);
  expect(b.put() && !b.flush());
  expect(b.peer_status.failure == (1ull << 32 | MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR));
}

int main() {
  for (u64 number : {0ull, 63ull, 64ull, 0x1234ull, 0xffffull, 0x10000ull, 0x123456789abcull}) {
    for (bool is_word : {false, true}) requests(number, is_word);
  }
  for (u32 bytes : {64, 128}) {
    for (u64 read : {0, 63, 64, 0xffffff}) completions(bytes, read);
  }
}

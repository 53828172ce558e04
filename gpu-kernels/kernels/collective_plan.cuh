// Runs a plan of `tenon-plans`, once for each slice of a call. src/collective/program.rs turns the
// plan into the tables that are read here.
//
// A plan's steps between two joins make a *phase*: first its copies and reductions, in order, and
// then its transfers. Those to or from one peer make a *flow*, and keep their order. Flows advance as
// their rings allow, so the plan is as free of deadlock here as it is on the host.

#pragma once

#include "collective.cuh"

namespace tenon::collective {

enum Area : u32 { INPUT, OUTPUT, SCRATCH };

// One block of a plan's range.
struct Location {
  Area area;
  u32 cell, block;
  reduce::Form form;
  u32 ranks;
};

enum Action : u32 { COPY, REDUCE, FINISH, FOLD, MERGE, TRANSFER, RECEIVE_AND_REDUCE };

// Its locations are what it writes or sends, and then `operands` more.
struct Step {
  Action action;
  u32 locations, operands;
};

// Some consecutive entries of a table.
struct Run {
  u32 first, count;
};

struct Flow {
  u32 peer, sends;
  Run steps;
};

struct Phase {
  Run steps, flows;
};

struct Program {
  const Phase* phases;
  const Flow* flows;
  const Step* steps;
  const Location* locations;
  u32 phase_count, scratch_cells;
};

// One of the caller's buffers.
struct Buffer {
  // Where the first block would be, if it held all blocks.
  u64 address;
  // Where each block starts and where the last ends, or null if all have one size.
  const u64* offsets;
};

struct PlanCall {
  Attempt attempt;
  reduce::Arithmetic arithmetic;
  Program program;
  Buffer input, output;
  u64 scratch;
  // The host's cut of the call, which decides the order of a reduction's operands. See
  // `Segmentation`.
  u64 len, block_bytes;
  u32 stripes, unit;
  // Each segment is cut again, into slices that take the same `width` bytes of every block.
  u64 slices, slices_per_segment;
  u32 width;
};

// Finds the bytes of a worker's present slice.
struct Slice {
  const PlanCall& call;
  u64 index, scratch;
  // Where the segment starts, its size, and the size of its largest block.
  u64 start, len, cell;
  // Where the slice starts in each block.
  u64 at;

  struct Bytes {
    u64 address;
    // The size of the slice and of its whole block, both in the form ELEMENT.
    u32 bytes;
    u64 whole;
  };

  TENON_INLINE Slice(const PlanCall& call, u32 worker, u64 index) : call(call), index(index) {
    const u64 segment = index / call.slices_per_segment;
    const u64 most = call.block_bytes * call.stripes;
    scratch = call.scratch + u64(worker) * call.program.scratch_cells * call.width;
    at = (index - segment * call.slices_per_segment) * call.width;
    start = segment * most;
    len = cell = least(most, call.len - start);
    if (call.stripes > 1) {
      const u64 units = ((len + call.stripes - 1) / call.stripes + call.unit - 1) / call.unit;
      cell = least(units * call.unit, call.block_bytes);
    }
  }

  TENON_INLINE Bytes operator[](const Location& location) const {
    const u64* offsets = location.area == INPUT ? call.input.offsets : call.output.offsets;
    const u64 address = location.area == INPUT ? call.input.address : call.output.address;
    const u64 block = location.block;
    u64 first = block * call.len, whole = call.len;
    if (call.stripes > 0) {
      first = least(block * cell, len);
      whole = least(cell, len - first);
      first += start;
    } else if (offsets) {
      first = offsets[block];
      whole = offsets[block + 1] - first;
    }
    const bool is_scratch = location.area == SCRATCH;
    return {is_scratch ? scratch + u64(location.cell) * call.width : address + first + at,
            slice_of(whole, at, call.width), whole};
  }
};

// Makes a copy or a reduction the job. Returns false if it has nothing to do.
TENON_INLINE bool describe(Leader& leader, const Slice& slice, const Step step) {
  const Location* locations = slice.call.program.locations + step.locations;
  const auto operand = [&](u32 i) {
    return reduce::Operand{slice[locations[i]].address, locations[i].form, locations[i].ranks};
  };
  const u32 bytes = slice[locations[0]].bytes;
  const bool divides = slice.call.arithmetic.op == reduce::AVERAGE;
  if (bytes == 0 || (step.action == FINISH && !divides)) return false;
  // As on the host, a lone operand keeps even the payloads of its NaNs.
  if (step.action == COPY || (step.action == FOLD && step.operands == 1 && !divides)) {
    const u64 stored = locations[0].form == reduce::WIDE ? 2 * bytes : bytes;
    leader.copy({operand(0).address, operand(1).address, lane() == 0 ? stored : 0});
    return true;
  }
  for (u32 i = lane(); i < step.operands; i += WARP) leader.shared.operands()[i] = operand(1 + i);
  const auto job = step.action == MERGE    ? Shared::MERGE
                   : step.action == REDUCE ? Shared::REDUCE
                                           : Shared::FOLD;
  if (lane() == 0) leader.reduce(job, step.operands, operand(0), bytes);
  return true;
}

// Makes a job of the transfers that can go on. Returns DONE once the `flows` have none left.
TENON_INLINE Outcome advance_flows(Leader& leader, const Slice& slice, const Run flows) {
  const Program& program = slice.call.program;
  for (Leader::Waiter keep_waiting{leader};;) {
    int awaited = -1;
    for (u32 first = 0; first < flows.count; first += WARP) {
      Flow flow = {};
      Step step = {};
      Slice::Bytes own = {};
      u32* cursor = nullptr;
      bool is_open = false;
      if (first + lane() < flows.count) {
        flow = program.flows[flows.first + first + lane()];
        cursor = &leader.link(flow.peer).cursors[flow.sends];
        // An empty slice is skipped, unless it is the first, whose header has the block's size.
        while (*cursor < flow.steps.count) {
          step = program.steps[flow.steps.first + *cursor];
          own = slice[program.locations[step.locations]];
          if ((is_open = own.bytes > 0 || slice.index == 0)) break;
          ++*cursor;
        }
      }
      const bool is_ready = is_open && leader.is_ready(flow.peer, flow.sends);
      const Lanes open = ballot(is_open), ready = ballot(is_ready);
      if (ready == 0) {
        if (awaited < 0 && open != 0) awaited = shuffle(flow.peer, lowest(open));
        continue;
      }
      // Any number of copies make one job, but each reduction is a job of its own.
      const Lanes copies = ballot(is_ready && step.action == TRANSFER);
      const bool goes = copies != 0 ? copies >> lane() & 1 : lane() == lowest(ready);
      Copy copy = {};
      if (goes) {
        const bool is_wide = program.locations[step.locations].form == reduce::WIDE;
        const u32 bytes = is_wide ? 2 * own.bytes : own.bytes;
        copy = flow.sends ? Copy{leader.reserve(flow.peer, bytes, own.whole), own.address, bytes}
                          : Copy{own.address, leader.take(flow.peer, own.whole), bytes};
        ++*cursor;
      }
      if (ballot(goes && !flow.sends && copy.from == 0)) return STOPPED;
      if (copies != 0) return leader.copy(copy);
      if (goes) {
        leader.shared.operands()[0] = {slice[program.locations[step.locations + 1]].address};
        leader.shared.operands()[1] = {copy.from};
        leader.reduce(Shared::REDUCE, 2, {own.address}, own.bytes);
      }
      return WORK;
    }
    if (awaited < 0) break;
    if (!keep_waiting(awaited)) return STOPPED;
  }
  for (u32 i = lane(); i < flows.count; i += WARP) {
    const Flow flow = program.flows[flows.first + i];
    leader.link(flow.peer).cursors[flow.sends] = 0;
  }
  sync_warp();
  return DONE;
}

// The next job of a worker.
TENON_INLINE Outcome next_in_plan(Leader& leader, const PlanCall& call) {
  const u32 worker = leader.worker - 1, workers = call.attempt.workers - 1;
  for (Place& place = leader.place;; place.turn++, place.phase = 0) {
    const u64 index = worker + place.turn * workers;
    if (index >= call.slices) return DONE;
    const Slice slice(call, worker, index);
    for (; place.phase < call.program.phase_count; place.phase++, place.step = 0) {
      const Phase phase = call.program.phases[place.phase];
      while (place.step < phase.steps.count) {
        if (describe(leader, slice, call.program.steps[phase.steps.first + place.step++])) {
          return WORK;
        }
      }
      const Outcome outcome = advance_flows(leader, slice, phase.flows);
      if (outcome != DONE) return outcome;
    }
  }
}

}  // namespace tenon::collective

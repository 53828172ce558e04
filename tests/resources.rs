//! What a rank costs, measured in processes of its own.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{fs, thread};

use common::processes::{Job, as_rank, report, status};
use common::{WIRES, Wire};
use rustix::process::{Resource, Rlimit, setrlimit};
use tenon::{Op, Operation};

struct Counting;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn run(size: usize, wires: &[Wire]) {
    for wire in wires {
        Job::start(size, "", |rank| wire.settings(rank)).expect_success(0..size);
    }
}

#[test]
fn a_warm_allreduce_allocates_nothing() {
    let Some((mut world, _)) = as_rank() else {
        return [2, 4].into_iter().for_each(|size| run(size, &WIRES));
    };
    let mut data = vec![0.0f32; 1 << 20];
    let mut round = |world: &mut tenon::Group| {
        let (before, start) = (ALLOCATIONS.get(), Instant::now());
        for count in [2, 256, 16 << 10, 1 << 20] {
            world.all_reduce(&mut data[..count], Op::Sum).unwrap();
        }
        (ALLOCATIONS.get() - before, start.elapsed())
    };
    assert!(round(&mut world).0 > 0, "the counter does not count");
    // A call that stalls for 50 ms asks its peers why, and that allocates on both sides. On a busy
    // machine, it takes a while for every rank to see a round in which none does.
    let mut rounds = Vec::new();
    for _ in 0..15 {
        rounds.extend((0..40).map(|_| round(&mut world)));
        let mut seen = [u8::from(rounds.iter().any(|round| round.0 == 0))];
        world.all_reduce(&mut seen, Op::Min).unwrap();
        if seen == [1] {
            break;
        }
    }
    let mut calm =
        rounds.windows(3).filter(|three| three.iter().all(|round| round.1.as_millis() < 40));
    assert!(calm.all(|three| three[2].0 == 0), "{rounds:?}");
    assert!(rounds.iter().any(|round| round.0 == 0), "{rounds:?}");
    world.barrier().unwrap();
}

#[test]
fn extra_memory_does_not_grow_with_the_message() {
    let Some((mut world, _)) = as_rank() else { return run(2, &[Wire::Shm, Wire::Tcp]) };
    let mut data = vec![1.0f32; 256 << 20];
    world.all_reduce(&mut data, Op::Sum).unwrap();
    assert!(data.iter().all(|&sum| sum == 2.0));
    let extra = status("VmHWM:") - (1 << 20);
    assert!(extra < 32 << 10, "the whole process held {extra} KiB beyond the gibibyte");
}

#[test]
fn a_message_of_over_four_gibibytes_arrives_intact() {
    const LEN: usize = (4 << 30) + 1;
    let Some((mut world, _)) = as_rank() else { return run(2, &[Wire::Shm, Wire::Tcp]) };
    // A period that divides no power of two, so that a wrapped offset shows.
    let period = tenon::testkit::pattern(0, 1_000_003);
    // Faulting the memory in would take most of the test's time in small pages.
    let mut data = memmap2::MmapMut::map_anon(LEN).unwrap();
    let _ = data.advise(memmap2::Advice::HugePage);
    if world.rank() == 0 {
        data.chunks_mut(period.len())
            .for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
        world.send(&data, 1, 0).unwrap();
    } else {
        assert_eq!(world.recv(&mut data, 0, 0).unwrap().count, LEN);
        assert!(data.chunks(period.len()).all(|chunk| *chunk == period[..chunk.len()]));
    }
}

#[test]
fn a_rank_that_waits_a_second_sleeps() {
    let Some((mut world, _)) = as_rank() else { return run(2, &[Wire::Shm, Wire::Tcp]) };
    let used = || {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    };
    world.barrier().unwrap();
    let before = used();
    if world.rank() == 0 {
        thread::sleep(Duration::from_secs(1));
    }
    world.all_reduce(&mut [1.0f32], Op::Sum).unwrap();
    assert!(used() - before < Duration::from_millis(50), "used {:?}", used() - before);
}

#[test]
fn killed_ranks_leave_no_file_behind() {
    if let Some((mut world, _)) = as_rank() {
        world.all_reduce(&mut vec![1.0f32; 1 << 20], Op::Sum).unwrap();
        world.send_recv(&[0u8], 1 - world.rank(), &mut [0], 1 - world.rank(), 0).unwrap();
        // Whatever has no name in a file system goes with its process.
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let shared: Vec<_> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
        let sockets = fs::read_to_string("/proc/net/unix").unwrap();
        let ours: Vec<_> = sockets.lines().filter(|line| line.contains("tenon")).collect();
        assert!(
            !shared.is_empty() && shared.iter().all(|line| line.contains("/memfd:")),
            "{shared:?}"
        );
        assert!(!ours.is_empty() && ours.iter().all(|line| line.contains(" @tenon-")), "{ours:?}");
        report("anonymous");
        return common::processes::await_release();
    }
    let names = || {
        fs::read_dir("/dev/shm")
            .unwrap()
            .map(|entry| entry.unwrap().file_name())
            .collect::<Vec<_>>()
    };
    let before = names();
    let mut job = Job::start(2, "", |rank| Wire::Shm.settings(rank));
    assert_eq!([job.line(0), job.line(1)], ["anonymous"; 2]);
    for rank in 0..2 {
        job.signal(rank, libc::SIGKILL);
        job.status(rank);
    }
    assert_eq!(names(), before);
}

#[test]
fn a_message_too_large_for_its_receivers_memory_is_an_error_on_both_ranks() {
    let Some((mut world, call)) = as_rank() else {
        for (wire, call) in WIRES.into_iter().zip(["recv_vec", "recv_vec", "broadcast_bytes"]) {
            Job::start(2, call, |rank| wire.settings(rank)).expect_success(0..2);
        }
        return;
    };
    let mut bytes = vec![0u8; (1 - world.rank()) << 30];
    if world.rank() == 1 {
        let limit = 1024 * status("VmSize:") as u64 + (512 << 20);
        setrlimit(Resource::As, Rlimit { current: Some(limit), maximum: None }).unwrap();
    }
    let result = match (&*call, world.rank()) {
        ("recv_vec", 0) => world.send(&bytes, 1, 0),
        ("recv_vec", _) => world.recv_vec(&mut bytes, 0, 0).map(drop),
        _ => world.broadcast_bytes(&mut bytes, 0),
    };
    let error = result.unwrap_err();
    assert!(error.to_string().contains("cannot allocate 1073741824 bytes"), "{error}");
}

#[test]
fn running_out_of_address_space_is_an_error_on_every_rank() {
    let Some((mut world, spare)) = as_rank() else {
        for (wire, spare) in WIRES.into_iter().flat_map(|wire| [(wire, "512"), (wire, "3000")]) {
            let program = |_| {
                // An arena for each thread would have set address space aside beforehand.
                let mut command = std::process::Command::new(std::env::current_exe().unwrap());
                command.env("MALLOC_ARENA_MAX", "1");
                command
            };
            let mut job = Job::start_with(4, spare, |rank| wire.settings(rank), program);
            // A peer that connected sooner would have its buffers before the limit was set.
            assert_eq!(job.line(0), "limited");
            (1..4).for_each(|rank| job.release(rank));
            job.expect_success(0..4);
        }
        return;
    };
    let mut data = vec![1.0f32; 4 << 20];
    if world.rank() == 0 {
        let bytes = 1024 * (status("VmSize:") + spare.parse::<usize>().unwrap()) as u64;
        setrlimit(Resource::As, Rlimit { current: Some(bytes), maximum: None }).unwrap();
        report("limited");
    } else {
        common::processes::await_release();
    }
    let result = world.run(Operation::all_to_all(&mut data));
    let error = result.map(drop).and_then(|()| world.barrier()).unwrap_err();
    assert!(error.to_string().contains("allocate"), "{error}");
}

//! The threads that kernels run on, and how many of them.
//!
//! A call uses the first of these that applies:
//!
//! 1. The team that a binding has lent it [`with`], such as PyTorch's OpenMP threads.
//! 2. The rayon pool inside whose `install` it is made.
//! 3. Tenon's own pool, with [`RAYON_NUM_THREADS`](from_environment) threads or else this rank's
//!    [`share`] of the host's CPUs.
//!
//! Threads take their work from a common list until it is empty. So any number of them may turn up,
//! and the result is the same.

mod pool;

use std::cell::Cell;
use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::{env, mem, thread};

use rayon::prelude::*;

/// Runs a closure on each of a team of threads, the caller among them, and returns when all have
/// finished. The closure never unwinds.
pub type ForkJoin<'a> = &'a dyn Fn(&(dyn Fn() + Sync));

#[derive(Clone, Copy)]
struct Loan {
    count: usize,
    /// Valid only until the [`with`] that set it returns.
    team: Option<ForkJoin<'static>>,
}

thread_local! {
    static LOAN: Cell<Option<Loan>> = const { Cell::new(None) };
}

/// The fewest CPUs that any job has left to this process.
static SHARE: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Has the kernels that `body` calls use at most `count` threads: those of `team`, or else those of
/// Tenon's own pool.
pub fn with<R>(count: usize, team: Option<ForkJoin<'_>>, body: impl FnOnce() -> R) -> R {
    struct Restore(Option<Loan>);

    impl Drop for Restore {
        fn drop(&mut self) {
            LOAN.set(self.0);
        }
    }

    // SAFETY: only the lifetime changes. `Restore` ends the loan before the borrow of `team` ends,
    // and `run` keeps no copy beyond its own return.
    let team = unsafe { mem::transmute::<Option<ForkJoin<'_>>, Option<ForkJoin<'static>>>(team) };
    let _restore = Restore(LOAN.replace(Some(Loan { count: count.max(1), team })));
    body()
}

/// The value of `RAYON_NUM_THREADS`. As in rayon, anything but a positive number counts as unset.
pub fn from_environment() -> Option<usize> {
    static COUNT: LazyLock<Option<NonZero<usize>>> =
        LazyLock::new(|| env::var("RAYON_NUM_THREADS").ok()?.trim().parse().ok());
    COUNT.map(NonZero::get)
}

/// The CPUs that this process may use, less those that the host's other ranks need.
pub fn share() -> usize {
    static CPUS: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));
    SHARE.load(Relaxed).clamp(1, *CPUS)
}

/// Records that a job has `cpus` for each of its ranks on this host.
pub fn limit_share(cpus: usize) {
    SHARE.fetch_min(cpus, Relaxed);
}

/// The most threads that a call from here would use.
pub fn count() -> usize {
    match LOAN.get() {
        Some(loan) => loan.count,
        None if rayon::current_thread_index().is_some() => rayon::current_num_threads(),
        None => from_environment().unwrap_or_else(share),
    }
}

/// Runs `work` at least once and at most `threads` times, on as many threads as can be had.
pub(crate) fn run(threads: usize, work: &(dyn Fn() + Sync)) {
    if threads <= 1 {
        return work();
    }
    let (arrivals, panic) = (AtomicUsize::new(0), Mutex::new(None));
    // A lent team may be larger than `threads`, and may be C's, through which nothing can unwind.
    let member = || {
        if arrivals.fetch_add(1, Relaxed) < threads
            && let Err(payload) = catch_unwind(AssertUnwindSafe(work))
        {
            *lock(&panic) = Some(payload);
        }
    };
    match LOAN.get() {
        Some(Loan { team: Some(team), .. }) => team(&member),
        None if rayon::current_thread_index().is_some() => {
            (0..threads).into_par_iter().for_each(|_| member());
        }
        _ => pool::run(threads, &member),
    }
    if let Some(payload) = lock(&panic).take() {
        resume_unwind(payload);
    }
}

/// Shares `items` among at most `threads` threads. An item should be microseconds of work or more.
pub(crate) fn for_each<I: Iterator + Send>(
    threads: usize,
    items: I,
    work: impl Fn(I::Item) + Sync,
) {
    let items = Mutex::new(items);
    let next = || lock(&items).next();
    run(threads.min(count()), &|| std::iter::from_fn(next).for_each(&work));
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn a_lent_team_does_the_work_and_its_surplus_members_none() {
        let (calls, runs) = (Cell::new(0), AtomicUsize::new(0));
        let team: ForkJoin<'_> = &|member| {
            calls.set(calls.get() + 1);
            (0..5).for_each(|_| member());
        };
        with(3, Some(team), || run(count(), &|| _ = runs.fetch_add(1, Relaxed)));
        assert_eq!((calls.get(), runs.into_inner()), (1, 3));
        assert!(LOAN.get().is_none());
    }

    #[test]
    fn every_item_is_done_once_when_several_threads_call_at_once() {
        let start = Barrier::new(3);
        let caller = || {
            start.wait();
            for round in 0..300 {
                let mut items = [0; 50];
                with(2 + round % 3, None, || for_each(4, items.iter_mut(), |item| *item += 1));
                assert_eq!(items, [1; 50]);
            }
        };
        thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(caller)));
    }

    #[test]
    fn a_panic_on_any_thread_reaches_the_caller() {
        let failing = || with(3, None, || for_each(3, 0..100, |item| assert_ne!(item, 70)));
        assert!(catch_unwind(failing).is_err());
    }
}

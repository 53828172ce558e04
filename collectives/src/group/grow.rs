//! Makes a larger world from a running one: with newcomers, or with a group of another job.

use std::time::Duration;

use tenon_bootstrap::{Config, interrupt};
use tenon_engine::Communicator;
use tenon_transport_core::net::nonce;
use tenon_transport_core::parse::LONGEST;
use tenon_transport_core::{Error, Result};

use crate::descriptor::CallKind;
use crate::operation::OperationExt;
use crate::{Group, Operation};

/// How often a rank that waits for another job checks that its own is still there.
const WATCH_INTERVAL: Duration = Duration::from_millis(10);

impl Group {
    /// How many processes wait to be admitted to the job. It does not wait and sends nothing, so
    /// members may differ for a moment. Only [`grow`](Self::grow) gives them one answer.
    ///
    /// # Errors
    /// If this is a world of one, which starts to listen at this call, and cannot.
    pub fn waiting(&self) -> Result<usize> {
        self.communicator.waiting()
    }

    /// Admits the processes that wait to join the job, and returns the group of them and this
    /// group's members. If none waits, it gives one `wait` to arrive, and then returns `None`.
    /// Every member must call it, and all get the same answer. Rank 0's `wait` counts.
    ///
    /// The newcomers get the same group from `connect`. Its ranks are in the order of their numbers
    /// in the job, which [`members`](Self::members) gives, so a replacement for a rank that
    /// [`shrink`](Self::shrink) left out takes that rank's place. It has connections of its own, and
    /// this group goes on working. A newcomer that dies while it joins is left out.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # fn example(mut world: tenon::Group, weights: &mut [f32]) -> tenon::Result<()> {
    /// if let Some(grown) = world.grow(Duration::ZERO)? {
    ///     world = grown;
    ///     let newcomers = world.newcomers();
    ///     let donor = (0..).find(|rank| !newcomers.contains(rank)).unwrap();
    ///     world.broadcast(weights, donor)?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [any call on a group](Group#errors). A member's error in opening new connections is
    /// returned on all, and leaves this group usable. If a member is lost meanwhile, the survivors
    /// either all get the new group, which has then failed, or none does.
    pub fn grow(&mut self, wait: Duration) -> Result<Option<Self>> {
        let (call, timeout) = (CallKind::Grow.call(), self.timeout);
        let communicator = self.communicator.share()?;
        let all_gather = &mut |mine: &[u8]| self.all_gather_bytes_as(call, mine);
        let grown = communicator.grow(call, (wait, timeout), all_gather)?;
        grown.map(|grown| Ok(Self { timeout, ..Self::world(grown)? })).transpose()
    }

    /// The ranks of this group that the latest [`grow`](Self::grow) before it admitted. There are
    /// none in a job that has not grown.
    pub fn newcomers(&self) -> Vec<usize> {
        self.communicator.newcomers()
    }

    /// Makes one group of this one and a group of another running job, which calls it too. The
    /// members of the group that passes `is_first` come first. Every member must call it.
    ///
    /// `config` names the store at which the two meet, and their `secret`. A `tcp://` store is on
    /// the host of the first group's rank 0. Other settings default to this job's, and the timeout
    /// to this group's. The result is a world of its own, whose failure leaves this group sound.
    ///
    /// ```no_run
    /// # fn example(world: &mut tenon::Group, is_prefill: bool) -> tenon::Result<()> {
    /// let config = "store=tcp://prefill-0:29600 secret=shared".parse()?;
    /// let both = world.merge(config, is_prefill)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`connect`](Self::connect), or `RankFailed` if the other job is lost. Those leave this
    /// group usable. Otherwise as for [any call on a group](Group#errors).
    pub fn merge(&mut self, config: Config, is_first: bool) -> Result<Self> {
        // The members wait for each other on a group that may fail. They wait only for rank 0, whose
        // own wait has a limit, so they need none.
        let mut own = self.duplicate()?;
        own.timeout = LONGEST;
        let mut leaders = None;
        let merged = own.meet(&config, is_first, self.timeout, &mut leaders);
        if let Err(error) = &merged {
            let groups = leaders.iter().chain([&own]);
            groups.for_each(|group| group.communicator.fail(error.clone()));
        }
        merged.map_err(|error| error.during("merge"))
    }

    /// The rank 0s of the two groups first make a world of two, `leaders`, to tell each other their
    /// sizes. Then all members of both connect.
    fn meet(
        &mut self,
        config: &Config,
        is_first: bool,
        timeout: Duration,
        leaders: &mut Option<Self>,
    ) -> Result<Self> {
        let (side, own) = (usize::from(!is_first), self.communicator.share()?);
        let connect = |name: &str, rank, size, leaders: Option<&Self>| {
            let (config, registry) = own.for_merge(config, timeout, name)?;
            let watched = leaders.map(|leaders| &leaders.communicator).into_iter().chain([&own]);
            unless_failed(&Vec::from_iter(watched), || {
                Self::connect(config.rank(rank).size(size), registry)
            })
        };
        // For each side, its size and a random name for the new world.
        let mut sides = [[self.size() as u64, u128::from_le_bytes(nonce()?) as u64]; 2];
        if self.rank() == 0 {
            let leaders = leaders.insert(connect("leaders", side, 2, None)?);
            leaders.run(Operation::all_gather(&mut sides))?;
        }
        self.run(Operation::broadcast(&mut sides, 0).described_as(CallKind::Merge.call()))?;
        let [[first, name], [second, _]] = sides;
        let rank = self.rank() + if is_first { 0 } else { first as usize };
        let size = first.saturating_add(second) as usize;
        connect(&format!("{name:x}"), rank, size, leaders.as_ref())
    }
}

/// Runs `connect`, and breaks it off with the error of any of `groups` that fails meanwhile.
fn unless_failed(
    groups: &[&Communicator],
    connect: impl FnOnce() -> Result<Group>,
) -> Result<Group> {
    let failure = || groups.iter().find_map(|group| group.failure());
    let connected = interrupt::watching(&|| failure().is_none().then_some(WATCH_INTERVAL), connect);
    connected.map_err(|error: Error| failure().unwrap_or(error))
}

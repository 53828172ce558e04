//! Makes groups from groups. They share the world's connections and threads.

use tenon_engine::{Call, mix};
use tenon_transport_core::Result;

use super::shape::check_rank;
use crate::descriptor::CallKind;
use crate::error::invalid;
use crate::operation::OperationExt;
use crate::{Group, Operation};

impl Group {
    /// Divides the ranks by `colour`. Within each new group they are ordered by `key`, and then by
    /// their ranks here. Every member must call it.
    ///
    /// ```
    /// # fn example(world: &mut tenon::Group) -> tenon::Result<()> {
    /// // Rows of eight ranks.
    /// let row = world.split(world.rank() / 8, world.rank())?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [any call on a group](Group#errors).
    pub fn split(&mut self, colour: usize, key: usize) -> Result<Self> {
        let mut all = vec![[colour as u64, key as u64]; self.size()];
        self.agree_on_child(Operation::all_gather(&mut all).described_as(CallKind::Split.call()))?;
        let mut ranks: Vec<_> =
            (0..self.size()).filter(|&rank| all[rank][0] == colour as u64).collect();
        ranks.sort_by_key(|&rank| all[rank][1]);
        self.child(&ranks)
    }

    /// Makes a group of `ranks`, in that order. Every member of this group must call it with the
    /// same list, and those not in the list get `None`.
    ///
    /// # Errors
    /// `InvalidArgument` if `ranks` repeats a rank or has one outside the group, and `Mismatch` if
    /// members pass different lists. Otherwise as for [any call on a group](Group#errors).
    pub fn subgroup(&mut self, ranks: &[usize]) -> Result<Option<Self>> {
        let listed =
            self.is_among(ranks).map_err(|error| self.communicator.reject("subgroup", error))?;
        let hash = ranks.iter().fold(0, |hash, &rank| mix(hash, rank as u64));
        let call = Call { counts_hash: hash as u32 | 1, ..CallKind::Subgroup.call() };
        self.agree_on_child(Operation::barrier().described_as(call))?;
        if listed {
            return self.child(ranks).map(Some);
        }
        self.children += 1;
        Ok(None)
    }

    /// Makes a group of `ranks`, in that order, which only they need call. It sends nothing and
    /// waits for nobody, so members that differ in `ranks` or `name` find out only by a timeout.
    ///
    /// The name tells apart groups of the same ranks, and can be used for them only once.
    ///
    /// ```
    /// # fn example(world: &mut tenon::Group) -> tenon::Result<()> {
    /// if world.rank() < 2 {
    ///     world.named_subgroup(&[0, 1], "first stage")?.barrier()?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// `InvalidArgument` if `ranks` repeats a rank, has one outside the group or lacks this one, or
    /// if these ranks have used `name` before. That [fails this group](Group#errors).
    pub fn named_subgroup(&mut self, ranks: &[usize], name: &str) -> Result<Self> {
        let words = ranks.iter().map(|&rank| rank as u64).chain(name.bytes().map(u64::from));
        let hash = words.fold(ranks.len() as u64, mix);
        let error = match self.is_among(ranks) {
            // A name of two numbers cannot equal an unnamed child's, which is one number.
            Ok(true) if self.named.insert(hash) => {
                let communicator = self.communicator.derive(ranks, [0, hash])?;
                return Ok(self.derived(communicator));
            }
            Ok(true) => invalid(format!("these ranks have used the name `{name}`; choose another")),
            Ok(false) => {
                invalid(format!("`ranks` lacks rank {}; only members call it", self.rank()))
            }
            Err(error) => error,
        };
        Err(self.communicator.reject("named_subgroup", error))
    }

    /// Makes a group of the same ranks, whose calls never meet this one's: for another thread, or
    /// for a library. Every member must call it.
    ///
    /// # Errors
    /// As for [any call on a group](Group#errors).
    pub fn duplicate(&mut self) -> Result<Self> {
        self.agree_on_child(Operation::barrier().described_as(CallKind::Duplicate.call()))?;
        self.child(&(0..self.size()).collect::<Vec<_>>())
    }

    /// Makes a group of the members that have not failed or left, in the same order. Every
    /// survivor must call it, and all get the same group. This one fails, if it had not already.
    ///
    /// It needs a strict majority of the members that are not proven dead, and silence is no
    /// proof. A rank on the smaller side of a cut link, or one that was given up while it was
    /// stopped, gets [`ErrorKind::Fenced`](tenon_transport_core::ErrorKind::Fenced).
    ///
    /// A call that failed here may have succeeded on other ranks, so the survivors should first
    /// agree on where to resume. If the new group fails in turn, shrink that.
    ///
    /// ```
    /// # use tenon::Op;
    /// # fn example(mut world: tenon::Group, step: u64) -> tenon::Result<()> {
    /// world = world.shrink()?;
    /// let mut resume_from = [step];
    /// world.all_reduce(&mut resume_from, Op::Min)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// - `Fenced` if this rank has no majority, or the others have gone on without it.
    /// - `Transport` if two survivors cannot reach each other.
    /// - `Timeout` if a survivor does not call it in time.
    /// - `InvalidArgument` if this group has been shrunk before.
    pub fn shrink(&mut self) -> Result<Self> {
        let communicator = self.communicator.shrink(CallKind::Shrink.call(), self.timeout)?;
        Ok(self.derived(communicator))
    }

    /// Whether this rank is in `ranks`, which must be distinct members.
    fn is_among(&self, ranks: &[usize]) -> Result<bool> {
        let mut listed = vec![false; self.size()];
        for &rank in ranks {
            check_rank("ranks", rank, listed.len())?;
            if std::mem::replace(&mut listed[rank], true) {
                return Err(invalid(format!("`ranks` lists rank {rank} twice")));
            }
        }
        Ok(listed[self.rank()])
    }

    /// Runs the collective that precedes making a child group. It can fail here and yet succeed on
    /// other members, so on an error their child is failed too: this rank will never join it.
    fn agree_on_child<T, B>(&mut self, operation: Operation<T, B>) -> Result<()> {
        let agreed = self.run(operation).map(drop);
        agreed.inspect_err(|error| self.communicator.fail_derive([self.children + 1], error))
    }

    fn child(&mut self, ranks: &[usize]) -> Result<Self> {
        self.children += 1;
        Ok(self.derived(self.communicator.derive(ranks, [self.children])?))
    }
}

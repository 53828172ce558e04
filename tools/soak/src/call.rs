//! One random call, and the result that a sequential program computes for it.
//!
//! All members draw from generators in the same state, so no draw may depend on the rank.

use anyhow::{Result, ensure};
use fastrand::Rng;
use tenon::{Algorithm, Group, Op, Operation};

use crate::kind::Kind::{self, *};
use crate::protocol::FailureScope;
use crate::round::{length, pick};

/// What an output holds before the call.
const BLANK: u32 = 0xdead_beef;

#[derive(Clone, Copy, Debug)]
enum Form {
    Blocking,
    /// Twice at once, in a scope.
    Overlapped,
    Owned,
    /// On a group that is made for this call.
    Duplicated,
}

#[derive(Debug)]
pub(crate) struct Call {
    /// `None` is a `send_recv` in which rank `r` sends to rank `r + root`, modulo the size.
    kind: Option<Kind>,
    form: Form,
    algorithm: Option<Algorithm>,
    op: Op,
    root: usize,
    size: usize,
    uneven: bool,
    /// The length of each block.
    counts: Vec<usize>,
    seed: u64,
}

impl Call {
    pub(crate) fn draw(rng: &mut Rng, size: usize, max_len: usize) -> Self {
        let whole = [Some(AllReduce), Some(AllReduce), Some(Reduce), Some(Broadcast), None];
        let in_blocks = [AllGather, ReduceScatter, Gather, Scatter, AllToAll].map(Some);
        let kind = pick(rng, [whole, in_blocks].as_flattened());
        let blocks = if kind.is_some_and(Kind::has_blocks) { size } else { 1 };
        let uneven = blocks > 1 && kind != Some(AllToAll) && rng.bool();
        let mut count = || length(rng, max_len);
        let counts =
            if uneven { (0..blocks).map(|_| count()).collect() } else { vec![count(); blocks] };
        Self {
            kind,
            form: pick(rng, &[Form::Blocking, Form::Overlapped, Form::Owned, Form::Duplicated]),
            algorithm: rng.bool().then(|| pick(rng, Algorithm::ALL)),
            op: pick(rng, &[Op::Sum, Op::Max, Op::BitXor]),
            root: rng.usize(..size),
            size,
            uneven,
            counts,
            seed: rng.u64(..),
        }
    }

    pub(crate) fn failure_scope(&self) -> FailureScope {
        match (self.kind, self.form) {
            (None, _) | (_, Form::Duplicated) => FailureScope::MaybeOnlyTheCall,
            _ => FailureScope::Group,
        }
    }

    /// Makes the call. The error is a [`tenon::Error`] unless the result was wrong.
    pub(crate) fn check(&self, group: &mut Group) -> Result<()> {
        let me = group.rank();
        let (input, expected) = (self.input(me), self.expected(me));
        let blank = || vec![BLANK; expected.len()];
        let (mut output, mut twin) = (blank(), None);
        group.set_algorithm(self.algorithm);
        match self.form {
            Form::Blocking => _ = group.run(self.operation(me, &input, &mut output))?,
            Form::Duplicated => {
                group.duplicate()?.run(self.operation(me, &input, &mut output))?;
            }
            Form::Owned => output = group.start(self.operation(me, input, output)).wait()?.output,
            Form::Overlapped => {
                let twin = twin.insert(blank());
                group.scope(|scope| {
                    let mut first = scope.start(self.operation(me, &input, &mut output));
                    scope.start(self.operation(me, &input, twin)).wait()?;
                    first.wait().map(drop)
                })?;
            }
        }
        let right = output == expected && twin.is_none_or(|twin| twin == expected);
        ensure!(right, "a wrong result among {:?}, in {self:?}", group.members());
        Ok(())
    }

    fn operation<I, O>(&self, me: usize, input: I, output: O) -> Operation<u32, tenon::Split<I, O>>
    where
        I: AsRef<[u32]>,
        O: AsMut<[u32]>,
    {
        let Self { op, root, size, .. } = *self;
        let Some(kind) = self.kind else {
            return Operation::send_recv(input, (me + root) % size, output, self.from(me));
        };
        let operation = kind.on(output, op, root);
        if self.uneven { operation.counts(&self.counts) } else { operation }.input(input)
    }

    fn from(&self, me: usize) -> usize {
        (me + self.size - self.root) % self.size
    }

    fn input(&self, me: usize) -> Vec<u32> {
        match self.kind {
            Some(Broadcast | Scatter) if me != self.root => Vec::new(),
            Some(AllGather | Gather) => self.block(me, me).collect(),
            _ => (0..self.counts.len()).flat_map(|block| self.block(me, block)).collect(),
        }
    }

    fn expected(&self, me: usize) -> Vec<u32> {
        let Some(kind) = self.kind else { return self.block(self.from(me), 0).collect() };
        let ranks = 0..self.size;
        match kind {
            Reduce | Gather if me != self.root => Vec::new(),
            AllReduce | Reduce => self.reduced(0),
            ReduceScatter => self.reduced(me),
            Broadcast => self.block(self.root, 0).collect(),
            Scatter => self.block(self.root, me).collect(),
            AllGather | Gather => ranks.flat_map(|rank| self.block(rank, rank)).collect(),
            AllToAll => ranks.flat_map(|rank| self.block(rank, me)).collect(),
        }
    }

    /// Block `block` as `rank` starts with it.
    fn block(&self, rank: usize, block: usize) -> impl Iterator<Item = u32> {
        let mut rng = Rng::with_seed(self.seed ^ (rank << 16 | block) as u64);
        (0..self.counts[block]).map(move |_| rng.u32(..))
    }

    fn reduced(&self, block: usize) -> Vec<u32> {
        let combine = |(a, b): (u32, u32)| match self.op {
            Op::Max => a.max(b),
            Op::BitXor => a ^ b,
            _ => a.wrapping_add(b),
        };
        (1..self.size).fold(self.block(0, block).collect(), |total: Vec<_>, rank| {
            total.into_iter().zip(self.block(rank, block)).map(combine).collect()
        })
    }
}

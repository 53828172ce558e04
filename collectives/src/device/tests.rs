//! Messages between accelerators, from a peer that breaks the protocol.

use std::sync::Arc;

use tenon_bootstrap::Config;
use tenon_cpu_kernels::DType;
use tenon_engine::{Call, Work};
use tenon_testkit::{self as testkit, Network};
use tenon_transport_core::{Error, ErrorKind, Memory, Registry, Result};

use super::{
    Compute, DeviceTask, Exported, Fold, HANDLE, Mark, Merge, Queue, Routine, StagingBuffers,
};
use crate::executor::Span;
use crate::group::{Group, GroupExt};

/// An accelerator that does no work, and whose memory no peer can map.
#[derive(Debug)]
struct Idle;

// SAFETY: its memory has the sizes asked for, and no caller looks at what its queues leave undone.
unsafe impl Compute for Idle {
    fn ordinal(&self) -> usize {
        0
    }

    fn check(&self, _: &str, _: u64, _: usize, _: usize) -> Result<()> {
        Ok(())
    }

    fn mark(&self) -> Result<Box<dyn Mark>> {
        unreachable!("it has no stream")
    }

    fn queues(&self, count: usize) -> Result<Vec<Box<dyn Queue>>> {
        Ok((0..count).map(|_| Box::new(Self) as _).collect())
    }

    fn allocate(&self, len: usize) -> Result<Memory> {
        Memory::zeroed(len)
    }

    fn export(&self, len: usize, _: bool) -> Result<Exported> {
        let handle = Err(Error::new(ErrorKind::Unavailable, "it shares nothing"));
        Ok(Exported { memory: Memory::zeroed(len)?, handle })
    }

    fn import(&self, _: &[u8; HANDLE]) -> Result<Memory> {
        unreachable!("it shares nothing")
    }

    fn pin(&self, len: usize) -> Result<(Memory, u64)> {
        Ok((Memory::zeroed(len)?, 0))
    }

    fn flush(&self) -> Result<()> {
        Ok(())
    }

    fn routine(&self, _: DType) -> Result<Routine> {
        unreachable!("it reduces nothing")
    }
}

// SAFETY: it touches no memory.
unsafe impl Queue for Idle {
    unsafe fn copy(&mut self, _: u64, _: u64, _: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn fold(&mut self, _: &Fold<'_>) -> Result<()> {
        Ok(())
    }

    unsafe fn merge(&mut self, _: &Merge<'_>) -> Result<()> {
        Ok(())
    }

    fn is_idle(&mut self) -> Result<bool> {
        Ok(true)
    }
}

/// How rank 1's receive of one chunk of 64 bytes ends, if rank 0 cuts chunks of `chunk` bytes.
fn receive_chunks_of(chunk: usize) -> Result<()> {
    let registry = Registry::new().with("simulated", Network::new(1).opener());
    let mut outcomes = testkit::threads(2, &Config::new().transport("simulated"), |me, config| {
        let mut world = Group::connect(config, &registry).unwrap();
        let (mut staging, span) =
            (StagingBuffers::open(Arc::new(Idle), world.communicator())?, Span::at(0, 64));
        staging.chunk = [chunk, 64][me];
        let (send, receive) = [(Some((1, span)), None), (None, Some((Some(0), span)))][me];
        let task = Box::new(DeviceTask::message(staging.into(), Vec::new(), 1, 0, send, receive));
        let work = Work { call: Call::default(), collective: false, task };
        let outcome = world.communicator().run(work, world.timeout()).result;
        // Keeps the sender until the receiver has had its say.
        let _ = world.barrier();
        outcome
    });
    outcomes.remove(1)
}

#[test]
fn a_short_staged_chunk_fails_its_receive() {
    receive_chunks_of(64).unwrap();
    let error = receive_chunks_of(48).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Protocol, &[0][..]), "{error}");
    assert!(error.to_string().contains("a short chunk"), "{error}");
}

//! Queues whose rings lie on pages that this process allocates, so that a GPU can map those pages
//! and nothing else of the provider's.

use std::ffi::c_void;
use std::io;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::Zeroable;
use rustix::mm::{Advice, madvise};
use tenon_transport_core::{Memory, Result};

use super::{Capacity, Handle, ProtectionDomain, QueuePair};
use crate::sys::*;

/// The size of a ring's entry on most cards. It is used only to estimate a size in an error
/// message.
const ENTRY_BYTES: usize = 64;

type Pages = Mutex<Vec<Memory>>;

/// A verbs parent domain: a protection domain with a custom allocator. The provider takes the
/// memory of its queues from [`ring_pages`].
#[derive(Debug)]
pub struct ParentDomain {
    handle: Handle<ibv_pd>,
    _thread_domain: Option<Handle<ibv_td>>,
    create_cq: Make<ibv_cq_init_attr_ex, ibv_cq>,
    /// Every allocation that the provider has been given. Boxed, since the provider keeps a pointer
    /// to the list.
    pages: Box<Pages>,
    domain: Arc<ProtectionDomain>,
}

impl ParentDomain {
    /// Makes a parent domain over `domain`. With `own_doorbell`, its queue pairs share no doorbell
    /// register with those that the CPU posts to, if the provider can keep them apart.
    ///
    /// # Errors
    /// If the provider has no parent domains, or cannot make another.
    pub fn new(domain: &Arc<ProtectionDomain>, own_doorbell: bool) -> Result<Arc<Self>> {
        let context = domain.context();
        let calls = context.extension().and_then(|calls| {
            let calls = calls.as_ptr();
            // SAFETY: the context is live, and its table is not written once it is open.
            unsafe {
                let threads = (*calls).alloc_td.zip((*calls).dealloc_td);
                Some(((*calls).alloc_parent_domain?, (*calls).create_cq_ex?, threads))
            }
        });
        let failure = |error| context.error("make a parent domain", error);
        let (create, create_cq, threads) =
            calls.ok_or_else(|| failure(io::ErrorKind::Unsupported.into()))?;
        // SAFETY: the context is live, and the thread domain is new.
        let thread_domain = threads.filter(|_| own_doorbell).map(|(create, destroy)| unsafe {
            Handle::new(create(context.as_ptr(), &mut ibv_td_init_attr { comp_mask: 0 }), destroy)
        });
        let thread_domain =
            thread_domain.transpose().map_err(|e| context.error("set a doorbell aside", e))?;
        let pages = Box::<Pages>::default();
        let mut attributes = ibv_parent_domain_init_attr {
            pd: domain.as_ptr(),
            td: thread_domain.as_ref().map_or(null_mut(), Handle::as_ptr),
            comp_mask: IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
                | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
            alloc: allocate,
            free: free_with_domain,
            pd_context: (&raw const *pages).cast_mut().cast(),
        };
        // SAFETY: the parent domain is new, and is destroyed before all that `attributes` points
        // to.
        let handle = unsafe {
            Handle::new(create(context.as_ptr(), &mut attributes), context.symbols().ibv_dealloc_pd)
        };
        let (handle, domain) = (handle.map_err(failure)?, domain.clone());
        Ok(Arc::new(Self { handle, _thread_domain: thread_domain, create_cq, pages, domain }))
    }

    /// The C object, for a vendor's own calls.
    pub fn as_ptr(&self) -> *mut ibv_pd {
        self.handle.as_ptr()
    }

    /// Makes a reliable queue pair, and a completion queue of at least `entries` that lives as long
    /// as the queue pair. [`QueuePair::post`] fails on it, since the caller writes its rings
    /// directly.
    ///
    /// # Errors
    /// If the card cannot make queues of these sizes, or the limit on locked memory is reached.
    pub fn queues(
        self: &Arc<Self>,
        port: u8,
        capacity: Capacity,
        entries: u32,
    ) -> Result<(QueuePair, *mut ibv_cq)> {
        let (context, symbols) = (self.domain.context(), self.domain.context().symbols());
        let failure = |action, entries: u32, error| {
            context.pinning_error(action, entries as usize * ENTRY_BYTES, error)
        };
        let mut attributes = ibv_cq_init_attr_ex::zeroed();
        (attributes.cqe, attributes.comp_mask) = (entries, IBV_CQ_INIT_ATTR_MASK_PD);
        attributes.parent_domain = self.as_ptr();
        // SAFETY: the context and the domain are live, and the queue is new.
        let completions = unsafe {
            Handle::new((self.create_cq)(context.as_ptr(), &mut attributes), symbols.ibv_destroy_cq)
        };
        let completions =
            completions.map_err(|error| failure("make a completion queue", entries, error))?;

        let (mut attributes, raw) = (ibv_qp_init_attr::zeroed(), completions.as_ptr());
        (attributes.send_cq, attributes.recv_cq, attributes.qp_type) = (raw, raw, IBV_QPT_RC);
        attributes.cap = capacity.raw();
        // SAFETY: the queue pair is new, and holds on to its completion queue and then this domain.
        let pair = unsafe {
            let handle = (symbols.ibv_create_qp)(self.as_ptr(), &mut attributes);
            let handle = Handle::new(handle, symbols.ibv_destroy_qp)
                .map_err(|error| failure("make a queue pair", capacity.sends, error))?;
            let parts = Arc::new((completions, self.clone()));
            QueuePair::adopt(&self.domain, handle, symbols.ibv_modify_qp, parts, port)
        };
        Ok((pair?, raw))
    }

    /// The allocation that holds the `len` bytes at `start`, if this domain's allocator made it.
    pub fn pages_of(&self, start: *mut c_void, len: usize) -> Option<Memory> {
        let holds = |pages: &&Memory| {
            let offset = start.addr().checked_sub(pages.as_ptr().addr());
            offset.and_then(|offset| offset.checked_add(len)).is_some_and(|end| end <= pages.len())
        };
        self.pages.lock().unwrap_or_else(PoisonError::into_inner).iter().find(holds).cloned()
    }
}

/// Allocates whole pages of zeros for a ring. A forked child does not inherit them, so
/// copy-on-write cannot part this process from the pages that the card uses.
///
/// # Errors
/// If there is not enough memory.
pub fn ring_pages(len: usize) -> Result<Memory> {
    let whole = len.max(1).checked_next_multiple_of(rustix::param::page_size());
    let pages = Memory::zeroed(whole.unwrap_or(usize::MAX))?;
    // SAFETY: the mapping is new and ours alone. Only a fork before Linux 5.12 needs the advice.
    let _ = unsafe { madvise(pages.as_ptr().cast(), pages.len(), Advice::LinuxDontFork) };
    Ok(pages)
}

/// The allocator's `alloc`. It returns null to refuse.
unsafe extern "C" fn allocate(
    _: *mut ibv_pd,
    pages: *mut c_void,
    len: usize,
    alignment: usize,
    _kind: u64,
) -> *mut c_void {
    let Ok(memory) = ring_pages(len) else { return null_mut() };
    let start = memory.as_ptr();
    if !start.addr().is_multiple_of(alignment.max(1)) {
        return null_mut();
    }
    // SAFETY: the provider passes the domain's `pd_context`, which outlives it.
    let pages = unsafe { &*pages.cast::<Pages>() };
    pages.lock().unwrap_or_else(PoisonError::into_inner).push(memory);
    start.cast()
}

/// The allocator's `free`, which does nothing. A GPU may still have the pages mapped, so they are
/// freed with the domain.
unsafe extern "C" fn free_with_domain(_: *mut ibv_pd, _: *mut c_void, _: *mut c_void, _kind: u64) {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_gets_whole_pages_or_none() {
        let page = rustix::param::page_size();
        let lens = [0, page, page + 1].map(|len| ring_pages(len).unwrap().len());
        assert_eq!(lens, [page, page, 2 * page]);
        assert!(ring_pages(usize::MAX - 1).is_err());
    }

    #[test]
    fn a_forked_child_gets_no_pages_of_a_ring() {
        let blocks = [ring_pages(1).unwrap(), Memory::zeroed(1).unwrap()];
        // SAFETY: the child makes only system calls, and `msync` touches no bytes.
        unsafe {
            let is_mapped = |at: usize| libc::msync(blocks[at].as_ptr().cast(), 1, 0) == 0;
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::_exit(i32::from(is_mapped(0) || !is_mapped(1)));
            }
            libc::waitpid(child, &mut status, 0);
            assert_eq!((status, is_mapped(0)), (0, true));
        }
    }
}

//! A GPU as the [`Accelerator`] of an RMA channel: device memory that a network card can register,
//! and host memory and doorbell registers that kernels can reach.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use tenon_transport_core::rma::{Accelerator, Mapped};
use tenon_transport_core::{Error, ErrorKind, Memory, Result};

use crate::runtime::Background;
use crate::runtime::release::Deferred;
use crate::{Gpu, GpuBuffer, Stream, Vendor, invalid};

/// A card reaches a GPU's memory in pages of this size.
const PAGE: usize = 64 << 10;

/// How many mappings there are of each registered range, since a driver registers a page only once.
static REGISTERED: Mutex<BTreeMap<(usize, usize), usize>> = Mutex::new(BTreeMap::new());

/// The size of an allocation that is sure to hold whole pages for `bytes`.
pub(super) fn padded(bytes: usize) -> Result<usize> {
    let padded = bytes.max(1).checked_next_multiple_of(PAGE).and_then(|len| len.checked_add(PAGE));
    padded.ok_or_else(|| invalid(format!("no memory holds {bytes} bytes")))
}

/// Takes whole pages of zeros for at least `bytes` from `allocate`. Returns the allocation, and the
/// pages in it.
pub(super) fn pages(
    stream: &Stream,
    bytes: usize,
    allocate: fn(&Gpu, usize) -> Result<GpuBuffer<u8>>,
) -> Result<(GpuBuffer<u8>, GpuBuffer<u8>)> {
    let padded = padded(bytes)?;
    let (_bound, mut whole) = (stream.gpu().bind()?, allocate(stream.gpu(), padded)?);
    stream.clear(&mut whole)?;
    stream.gpu().driver().complete_copies_for_card(whole.address())?;
    let start = whole.address().next_multiple_of(PAGE as u64);
    let pages = GpuBuffer::sharing(start, padded - PAGE, whole.owner.clone());
    Ok((whole, pages))
}

/// Allocates and maps memory on the GPU of its stream.
pub(super) struct GpuAccelerator(pub(super) Stream);

// SAFETY: each result owns what it describes, and the addresses are the driver's.
unsafe impl Accelerator for GpuAccelerator {
    fn upload(&self, bytes: &[u8]) -> Result<Memory> {
        let (_, pages) = pages(&self.0, bytes.len(), GpuBuffer::coherent)?;
        let mut front = GpuBuffer::sharing(pages.address(), bytes.len(), pages.owner.clone());
        self.0.write(&mut front, bytes).map(|()| pages.for_card())
    }

    fn map(&self, memory: &Memory) -> Result<Mapped> {
        let range = (memory.as_ptr() as usize, memory.len());
        // SAFETY: the result keeps the memory until after it has been unregistered.
        let (registration, address) = unsafe { Registration::new(self.0.gpu(), range, false) }
            .map_err(|error| error.during("mapping an RMA channel's queues into the GPU"))?;
        Ok(Mapped::new(address, Deferred::new((registration, memory.clone()))))
    }

    unsafe fn map_registers(&self, registers: NonNull<u8>) -> Result<Mapped> {
        let (start, page) = (registers.as_ptr() as usize, rustix::param::page_size());
        let (gpu, range) = (self.0.gpu(), (start - start % page, page));
        // SAFETY: the caller keeps the page mapped.
        let made = unsafe { Registration::new(gpu, range, true) };
        let (registration, address) = made.map_err(|error| {
            let needs = match gpu.vendor() {
                Vendor::Nvidia => {
                    "the nvidia module's option NVreg_RegistryDwords=\"PeerMappingOverride=1;\""
                }
                Vendor::Amd => {
                    "an amdgpu module that can map other PCI devices, such as ROCm's own"
                }
            };
            let ordinal = gpu.ordinal();
            let message = format!(
                "GPU {ordinal} cannot map the card's doorbell, which takes {needs} ({error})"
            );
            Error::new(ErrorKind::Unavailable, message)
        })?;
        Ok(Mapped::new(address + (start % page) as u64, registration))
    }
}

/// One counted reference to a range of host memory, given as its start and length, that is
/// registered with the driver.
struct Registration(Gpu, (usize, usize));

impl Registration {
    /// Registers `range` unless it is registered already, and also returns the GPU's address of its
    /// start. The range holds a card's registers if `is_io`.
    ///
    /// # Safety
    /// The range must stay mapped until the result is dropped.
    unsafe fn new(
        gpu: &Gpu,
        range @ (start, len): (usize, usize),
        is_io: bool,
    ) -> Result<(Self, u64)> {
        let mut registered = REGISTERED.lock().unwrap_or_else(PoisonError::into_inner);
        let _bound = gpu.bind()?;
        if !registered.contains_key(&range) {
            // SAFETY: the caller keeps the range mapped.
            unsafe { gpu.driver().register(start as u64, len, is_io) }?;
        }
        *registered.entry(range).or_default() += 1;
        drop(registered);
        let this = Self(gpu.clone(), range);
        // SAFETY: the range is registered.
        unsafe { gpu.driver().device_address(start as u64) }.map(|address| (this, address))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let Self(gpu, range) = self;
        gpu.quiesce();
        let (_bound, _background) = (gpu.bind(), Background::enter());
        let mut registered = REGISTERED.lock().unwrap_or_else(PoisonError::into_inner);
        match registered.remove(range) {
            Some(shares @ 2..) => drop(registered.insert(*range, shares - 1)),
            // SAFETY: this was the last reference, and each waited for its GPU when dropped.
            _ => drop(unsafe { gpu.driver().unregister(range.0 as u64) }),
        }
    }
}

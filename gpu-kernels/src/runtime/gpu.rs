//! One GPU, in the context that PyTorch and other libraries use too: CUDA's primary context, or
//! HIP's only one.

use std::collections::HashMap;
use std::ffi::c_int;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use tenon_cpu_kernels::Fp8Format;
use tenon_transport_core::{Error, ErrorKind, Result, pci};

use super::Background;
use super::compiler::Target;
use super::driver::{Attribute, Context, Description, Driver};
use super::progress::Progress;
use crate::runtime::kernel::Modules;
use crate::{Architecture, GpuSlice, Vendor, invalid};

/// An open GPU. Clones are handles on the same one, which stays open until the process ends.
///
/// No call changes which device is current on the calling thread.
#[derive(Clone)]
pub struct Gpu {
    opened: &'static Opened,
}

struct Opened {
    ordinal: usize,
    driver: Driver,
    device: c_int,
    context: Context,
    name: String,
    target: Target,
    capability: (u32, u32),
    multiprocessors: u32,
    modules: Modules,
    progress: Progress,
}

// SAFETY: a context may be current on any number of threads, and this one is never released.
unsafe impl Send for Opened {}
// SAFETY: as for `Send`.
unsafe impl Sync for Opened {}

impl Gpu {
    /// The number of GPUs that this process can see. They are all of [one vendor](Vendor::of_process).
    ///
    /// # Errors
    /// [`ErrorKind::Unavailable`] if there is no driver, or no GPU.
    pub fn count() -> Result<usize> {
        Driver(Vendor::of_process()?).count()
    }

    /// Opens the GPU with this number.
    ///
    /// # Errors
    /// If there is no driver or no such GPU, or the GPU is older than sm_80 or gfx90a, or is one
    /// of AMD's with waves of 32 lanes.
    pub fn open(ordinal: usize) -> Result<Self> {
        static OPEN: Mutex<Option<HashMap<usize, &Opened>>> = Mutex::new(None);
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        let open = open.get_or_insert_default();
        let opened = open.get(&ordinal).copied().map_or_else(|| Opened::new(ordinal), Ok)?;
        open.insert(ordinal, opened);
        Ok(Self { opened })
    }

    /// The GPU's number among those that this process can see.
    pub fn ordinal(&self) -> usize {
        self.opened.ordinal
    }

    /// The GPU's model, as the driver names it.
    pub fn name(&self) -> &str {
        &self.opened.name
    }

    /// Its maker.
    #[inline]
    pub fn vendor(&self) -> Vendor {
        self.opened.driver.0
    }

    /// Its instruction set.
    pub fn architecture(&self) -> Architecture {
        self.opened.target.architecture
    }

    /// The threads of a warp: 32 on NVIDIA's GPUs, and 64 on AMD's, where it is called a wave.
    pub fn lanes(&self) -> u32 {
        self.architecture().lanes()
    }

    /// The variant of FP8 that its matrix instructions take. It is FNUZ on gfx942 alone.
    pub fn fp8_format(&self) -> Fp8Format {
        match self.architecture() {
            Architecture::Gfx("gfx942") => Fp8Format::E4m3Fnuz,
            _ => Fp8Format::E4m3,
        }
    }

    /// Its compute capability: `(9, 0)` for sm_90. AMD's numbers overlap NVIDIA's, as in `(9, 0)` for
    /// gfx90a, so tell GPUs apart by their [`architecture`](Self::architecture).
    pub fn capability(&self) -> (u32, u32) {
        self.opened.capability
    }

    /// How many multiprocessors it has, which AMD calls compute units.
    pub fn multiprocessors(&self) -> u32 {
        self.opened.multiprocessors
    }

    /// The most bytes of shared memory that a block of threads may have.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn shared_memory(&self) -> Result<u32> {
        self.attribute(Attribute::SHARED_MEMORY)
    }

    /// The free bytes and the total bytes of the GPU's memory, in that order.
    ///
    /// # Errors
    /// If the driver fails, as it does after a kernel has crashed.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (_bound, _background) = (self.bind()?, Background::enter());
        // SAFETY: it takes no handle.
        unsafe { self.driver().memory() }
    }

    /// Makes the GPU's context current on this thread, until the result is dropped.
    #[inline]
    pub(crate) fn bind(&self) -> Result<Bound> {
        let driver = self.driver();
        let current = driver.context()?;
        if current == self.opened.context {
            return Ok(Bound { previous: None });
        }
        // SAFETY: the context is never released.
        unsafe { driver.set_context(self.opened.context) }?;
        Ok(Bound { previous: Some((driver, current)) })
    }

    /// Fails unless the argument `name` lies on this GPU, at a multiple of `alignment` bytes.
    pub(crate) fn check<T>(&self, name: &str, slice: &GpuSlice<T>, alignment: usize) -> Result<()> {
        if slice.is_empty() {
            return Ok(());
        }
        let (address, own) = (slice.address(), self.ordinal());
        match self.owner_of(address)? {
            Some(ordinal) if ordinal != own => Err(invalid(format!(
                "`{name}` is on GPU {ordinal}, but the stream is on GPU {own}; use one GPU for both"
            ))),
            None => Err(invalid(format!("`{name}` is not in a GPU's memory"))),
            Some(_) if !address.is_multiple_of(alignment as u64) => Err(invalid(format!(
                "`{name}` starts at {address:#x}, but must be aligned to {alignment} bytes"
            ))),
            Some(_) => Ok(()),
        }
    }

    fn owner_of(&self, address: u64) -> Result<Option<usize>> {
        self.bind().map(|_bound| self.driver().owner_of(address))
    }

    fn attribute(&self, attribute: Attribute) -> Result<u32> {
        self.driver().attribute(self.opened.device, attribute)
    }

    /// Whether it has a cache-coherent link to its CPU, as on Grace Hopper.
    pub(crate) fn is_coherent(&self) -> bool {
        self.attribute(Attribute::USES_HOST_PAGE_TABLES).is_ok_and(|has| has != 0)
    }

    /// Whether a running kernel sees a network card's writes to a window in order. Otherwise each
    /// signal received needs a flush by the host, so kernels cannot use an RMA channel.
    pub(crate) fn orders_card_writes(&self) -> bool {
        self.driver().orders_card_writes(self.opened.device)
    }

    /// How it is attached to the host, if the driver says.
    pub(crate) fn on_pci(&self) -> Option<pci::Gpu> {
        let byte = |attribute| self.attribute(attribute).ok()?.try_into().ok();
        let address = pci::Address {
            domain: self.attribute(Attribute::PCI_DOMAIN).ok()?,
            bus: byte(Attribute::PCI_BUS)?,
            device: byte(Attribute::PCI_DEVICE)?,
            function: 0,
        };
        Some(pci::Gpu { address, is_coherent: self.is_coherent() })
    }

    #[inline]
    pub(crate) fn driver(&self) -> Driver {
        self.opened.driver
    }

    pub(super) fn target(&self) -> Target {
        self.opened.target
    }

    pub(super) fn context(&self) -> Context {
        self.opened.context
    }

    pub(crate) fn modules(&self) -> &Modules {
        &self.opened.modules
    }

    pub(super) fn progress(&self) -> &Progress {
        &self.opened.progress
    }
}

/// Keeps a GPU's context current on this thread. Binding again meanwhile costs only one query.
#[must_use = "the context is current only until this is dropped"]
pub(crate) struct Bound {
    /// The context to put back, if it was another. In CUDA it is null if the thread had none.
    previous: Option<(Driver, Context)>,
}

impl Drop for Bound {
    #[inline]
    fn drop(&mut self) {
        if let Some((driver, previous)) = self.previous {
            // SAFETY: it was current on this thread a moment ago.
            let _ = unsafe { driver.set_context(previous) };
        }
    }
}

impl Opened {
    fn new(ordinal: usize) -> Result<&'static Self> {
        let count = Gpu::count()?;
        if ordinal >= count {
            return Err(invalid(format!(
                "there is no GPU {ordinal}; this process can see {count}"
            )));
        }
        let driver = Driver(Vendor::of_process()?);
        let Description { device, name, target, lanes } = driver.describe(ordinal)?;
        if let Some(shortcoming) = target.architecture.shortcoming(lanes) {
            let message = format!("GPU {ordinal} ({name}) {shortcoming}");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let attribute = |attribute| driver.attribute(device, attribute);
        let capability = (attribute(Attribute::MAJOR)?, attribute(Attribute::MINOR)?);
        let multiprocessors = attribute(Attribute::MULTIPROCESSORS)?;
        let _background = Background::enter();
        Ok(Box::leak(Box::new(Self {
            ordinal,
            driver,
            device,
            context: driver.retain_context(device)?,
            name,
            target,
            capability,
            multiprocessors,
            modules: Modules::default(),
            progress: Progress::default(),
        })))
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu").field("ordinal", &self.ordinal()).field("name", &self.name()).finish()
    }
}

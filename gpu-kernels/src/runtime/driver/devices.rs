//! Counting and describing GPUs, and choosing the one that a thread's calls act on.

use std::ffi::{CStr, c_int};
use std::ptr::{null_mut, without_provenance_mut};

use tenon_transport_core::{Error, ErrorKind, Result};

use super::status::NO_AMD_GPU;
use super::{Driver, Handle};
use crate::runtime::compiler::Target;
use crate::runtime::sys::cuda::*;
use crate::runtime::sys::hip::*;
use crate::{Architecture, Vendor};

/// What makes a GPU current on a thread: its primary context in CUDA, and its number in HIP.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Context(Handle);

impl Context {
    fn of_number(device: c_int) -> Self {
        Self(without_provenance_mut(device as usize))
    }

    fn number(self) -> c_int {
        self.0.addr() as c_int
    }
}

/// A property of a GPU that both runtimes report.
#[derive(Clone, Copy)]
pub(crate) struct Attribute(CUdevice_attribute, hipDeviceAttribute_t);

impl Attribute {
    pub(crate) const MAJOR: Self = Self(
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        hipDeviceAttributeComputeCapabilityMajor,
    );
    pub(crate) const MINOR: Self = Self(
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        hipDeviceAttributeComputeCapabilityMinor,
    );
    pub(crate) const MULTIPROCESSORS: Self =
        Self(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, hipDeviceAttributeMultiprocessorCount);
    pub(crate) const SHARED_MEMORY: Self = Self(
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        hipDeviceAttributeMaxSharedMemoryPerBlock,
    );
    pub(crate) const USES_HOST_PAGE_TABLES: Self = Self(
        CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
        hipDeviceAttributePageableMemoryAccessUsesHostPageTables,
    );
    pub(crate) const PCI_DOMAIN: Self =
        Self(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, hipDeviceAttributePciDomainID);
    pub(crate) const PCI_BUS: Self =
        Self(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, hipDeviceAttributePciBusId);
    pub(crate) const PCI_DEVICE: Self =
        Self(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, hipDeviceAttributePciDeviceId);
}

/// What a runtime says of a GPU that has not been opened yet.
pub(crate) struct Description {
    /// The runtime's name for it in other calls.
    pub(crate) device: c_int,
    pub(crate) name: String,
    pub(crate) target: Target,
    pub(crate) lanes: u32,
}

calls! {
    /// The current GPU's free bytes and total bytes.
    fn memory() -> bytes: (usize, usize) {
        cuMemGetInfo_v2(&mut bytes.0, &mut bytes.1),
        hipMemGetInfo(&mut bytes.0, &mut bytes.1),
    }

    /// Makes a GPU current on this thread.
    fn set_context(context: Context) {
        cuCtxSetCurrent(context.0),
        hipSetDevice(context.number()),
    }

    /// Waits for all the work on the current GPU. It spoils any capture there.
    fn synchronize_gpu() {
        cuCtxSynchronize(),
        hipDeviceSynchronize(),
    }
}

impl Driver {
    /// Starts the runtime, and counts its GPUs. It fails if there is none.
    pub(crate) fn count(self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the runtime writes one number.
        unsafe {
            match self.0 {
                Vendor::Nvidia => {
                    cuda!(cuInit(0)).and_then(|()| cuda!(cuDeviceGetCount(&mut count)))?
                }
                // This is HIP's answer if it cannot start, as when it cannot open /dev/kfd.
                Vendor::Amd => {
                    _ = hip!(hipGetDeviceCount(&mut count) except hipErrorInvalidDevice)?
                }
            }
        }
        match (count, self.0) {
            (1.., _) => Ok(count as usize),
            (_, Vendor::Amd) => Err(Error::new(ErrorKind::Unavailable, NO_AMD_GPU)),
            (_, Vendor::Nvidia) => Err(Error::new(ErrorKind::Unavailable, "there is no GPU")),
        }
    }

    /// Describes the GPU with this number, which must be below the [`count`](Self::count).
    pub(crate) fn describe(self, ordinal: usize) -> Result<Description> {
        let (mut device, mut name) = (ordinal as c_int, [0u8; 256]);
        // SAFETY: the runtime writes a device, and at most 255 bytes of its name.
        unsafe {
            match self.0 {
                Vendor::Nvidia => {
                    cuda!(cuDeviceGet(&mut device, ordinal as c_int))?;
                    cuda!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
                }
                Vendor::Amd => hip!(hipDeviceGetName(name.as_mut_ptr().cast(), 255, device))?,
            }
        }
        let (target, lanes) = match self.0 {
            Vendor::Nvidia => {
                let major = self.attribute(device, Attribute::MAJOR)?;
                let number = 10 * major + self.attribute(device, Attribute::MINOR)?;
                (Target::from(number), Architecture::Sm(number).lanes())
            }
            Vendor::Amd => {
                (amd_target(device)?, hip_attribute(device, hipDeviceAttributeWarpSize)?)
            }
        };
        Ok(Description { device, name: text_of(&name), target, lanes })
    }

    pub(crate) fn attribute(self, device: c_int, attribute: Attribute) -> Result<u32> {
        match self.0 {
            Vendor::Nvidia => cuda_attribute(device, attribute.0),
            Vendor::Amd => hip_attribute(device, attribute.1),
        }
    }

    /// The context of `device` that other libraries use too. It is never released.
    pub(crate) fn retain_context(self, device: c_int) -> Result<Context> {
        let mut context = null_mut();
        match self.0 {
            // SAFETY: the driver writes a context.
            Vendor::Nvidia => unsafe { cuda!(cuDevicePrimaryCtxRetain(&mut context, device)) }
                .map(|()| Context(context)),
            Vendor::Amd => Ok(Context::of_number(device)),
        }
    }

    /// What is current on this thread. Until the thread chooses, that is a null context in CUDA,
    /// and GPU 0 in HIP.
    #[inline]
    pub(crate) fn context(self) -> Result<Context> {
        let (mut context, mut device) = (null_mut(), 0);
        // SAFETY: the runtime writes one context or one number.
        unsafe {
            match self.0 {
                Vendor::Nvidia => cuda!(cuCtxGetCurrent(&mut context)).map(|()| Context(context)),
                Vendor::Amd => hip!(hipGetDevice(&mut device)).map(|()| Context::of_number(device)),
            }
        }
    }

    /// Lets the current GPU reach the memory of `peer`, if it cannot already.
    pub(crate) fn enable_peer_access(self, peer: Context) -> Result<()> {
        // SAFETY: contexts are never released.
        unsafe {
            match self.0 {
                Vendor::Nvidia => cuda!(
                    cuCtxEnablePeerAccess(peer.0, 0) except CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
                ),
                Vendor::Amd => hip!(
                    hipDeviceEnablePeerAccess(peer.number(), 0) except hipErrorPeerAccessAlreadyEnabled
                ),
            }
        }
        .map(drop)
    }

    /// Whether a running kernel on `device` sees a network card's writes to a window in order.
    pub(crate) fn orders_card_writes(self, device: c_int) -> bool {
        match self.0 {
            Vendor::Nvidia => {
                cuda_attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)
                    .is_ok_and(|order| order >= CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER.0 as u32)
            }
            // HIP has neither this attribute nor a flush. A window is uncached there, so no cache
            // lies between the card's writes and a kernel's loads.
            Vendor::Amd => true,
        }
    }

    /// Makes what a card has written to the current GPU visible to running kernels. It is needed
    /// only if the GPU does not [order those writes](Self::orders_card_writes).
    pub(crate) fn flush_card_writes(self) -> Result<()> {
        let target = CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
        let scope = CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;
        match self.0 {
            // SAFETY: it takes no pointer.
            Vendor::Nvidia => unsafe { cuda!(cuFlushGPUDirectRDMAWrites(target, scope)) },
            Vendor::Amd => Ok(()),
        }
    }
}

fn cuda_attribute(device: c_int, attribute: CUdevice_attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the driver writes one number.
    unsafe { cuda!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
}

fn hip_attribute(device: c_int, attribute: hipDeviceAttribute_t) -> Result<u32> {
    let mut value = 0;
    // SAFETY: for the attributes of the table, HIP writes one number.
    unsafe { hip!(hipDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
}

fn amd_target(device: c_int) -> Result<Target> {
    // SAFETY: the struct is made of numbers, and HIP writes one such struct.
    let properties = unsafe {
        let mut properties: hipDeviceProp_tR0600 = std::mem::zeroed();
        hip!(hipGetDevicePropertiesR0600(&mut properties, device)).map(|()| properties)
    }?;
    let id: &'static str = text_of(bytemuck::cast_slice(&properties.gcnArchName)).leak();
    match hip_attribute(device, hipDeviceAttributeWallClockRate)? {
        0 => Err(Error::new(
            ErrorKind::Unavailable,
            format!(
                "HIP gives no rate for the clock of GPU {device}, which times kernels' waits; update ROCm"
            ),
        )),
        kilohertz => Ok(Target::from(id).with_clock(kilohertz)),
    }
}

fn text_of(c_string: &[u8]) -> String {
    CStr::from_bytes_until_nul(c_string).unwrap_or_default().to_string_lossy().into()
}

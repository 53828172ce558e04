//! A kernel of one's own, `greet.cu`, sends to another rank's GPU without returning to the host.
//!
//!     tenon run -n 2 -- target/release/examples/device_put
//!     TENON_TRANSPORT=ibgda tenon run -n 2 -- target/release/examples/device_put
//!
//! The first goes by IPC, within a host. The second goes through an RDMA card.

use anyhow::{Result, ensure};
use tenon::gpu::{Channel, Gpu, KernelSource, Launch};

const GREET: KernelSource = KernelSource::new("greet.cu", include_str!("greet.cu"));
const COUNT: u64 = 20_000;

fn main() -> Result<()> {
    let mut world = tenon::connect(tenon::Config::new())?;
    let (rank, ranks) = (world.rank(), world.size());
    let gpu = Gpu::open(rank % Gpu::count()?.max(1))?;
    let stream = gpu.stream()?;

    // A window on every rank, and one signal from each. The channel compiles the kernel, since the
    // code that sends depends on the transport and the card.
    let channel = Channel::new(&mut world, &gpu, 2 * COUNT as usize * size_of::<u64>(), 1)?;
    let (greet, sum) = (channel.kernel(&GREET, "greet")?, stream.zeros::<u64>(1)?);

    let launch = Launch::new(1, gpu.lanes());
    // SAFETY: these three words are a `Greeting`, and the window has twice `COUNT` words.
    unsafe { greet.launch(&stream, launch, &[channel.descriptor(), COUNT, sum.address()]) }?;
    let sum = stream.download(&sum)?[0];
    channel.check()?;

    let before = (rank + ranks - 1) % ranks;
    let due: u64 = (0..COUNT).map(|i| i * i + before as u64).sum();
    ensure!(sum == due, "the words from rank {before} add up to {sum}, and not to {due}");
    println!("rank {rank}: {COUNT} words arrived from the kernel of rank {before}");
    Ok(())
}

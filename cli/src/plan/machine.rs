//! The flags that describe a machine to the cost model of `--simulate`.
//!
//! The defaults are round figures, not those of any one machine.

use tenon_plans::{Link, Model};

const SHM: Link = Link { overhead_us: 0.1, latency_us: 0.2, bandwidth_gb_s: 10.0 };
const LOOPBACK: Link = Link { overhead_us: 2.0, latency_us: 2.0, bandwidth_gb_s: 4.0 };

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Transport {
    Shm,
    Tcp,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The model (times in µs, rates in GB/s)")]
#[group(requires = "simulate")]
pub(super) struct Machine {
    /// CPU time at each end of a message within a node [default: 0.1 on shm, 2 on tcp]
    #[arg(long, value_name = "TIME")]
    local_overhead: Option<f64>,

    /// Latency within a node [default: 0.2 on shm, 2 on tcp]
    #[arg(long, value_name = "TIME")]
    local_latency: Option<f64>,

    /// Each rank's bandwidth within a node [default: 10 on shm, 4 on tcp]
    #[arg(long, value_name = "RATE")]
    local_bandwidth: Option<f64>,

    /// CPU time at each end of a message between nodes
    #[arg(long, value_name = "TIME", default_value_t = 2.0)]
    network_overhead: f64,

    /// Latency between nodes
    #[arg(long, value_name = "TIME", default_value_t = 10.0)]
    network_latency: f64,

    /// The bandwidth of a node's link, which its ranks share
    #[arg(long, value_name = "RATE", default_value_t = 12.5)]
    network_bandwidth: f64,

    /// How fast a rank reduces
    #[arg(long, value_name = "RATE", default_value_t = 10.0)]
    reduce_bandwidth: f64,

    /// How fast a rank copies
    #[arg(long, value_name = "RATE", default_value_t = 10.0)]
    copy_bandwidth: f64,
}

impl Machine {
    pub(super) fn model(&self, transport: Transport) -> Model {
        let usual = match transport {
            Transport::Shm => SHM,
            Transport::Tcp => LOOPBACK,
        };
        Model {
            local: Link {
                overhead_us: self.local_overhead.unwrap_or(usual.overhead_us),
                latency_us: self.local_latency.unwrap_or(usual.latency_us),
                bandwidth_gb_s: self.local_bandwidth.unwrap_or(usual.bandwidth_gb_s),
            },
            network: Link {
                overhead_us: self.network_overhead,
                latency_us: self.network_latency,
                bandwidth_gb_s: self.network_bandwidth,
            },
            reduce_gb_s: self.reduce_bandwidth,
            copy_gb_s: self.copy_bandwidth,
        }
    }
}

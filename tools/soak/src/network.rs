//! A network for one round, on which the kernel slows, resets or drops its packets.
//!
//! A network namespace belongs to a thread, and passes to the sockets and processes that the thread
//! makes. A `Network` exists only on a thread that has entered a new namespace, so its commands
//! cannot reach the machine's own network. The kernel removes the namespace when its last user ends.

use std::marker::PhantomData;
use std::process::Command;
use std::{env, fs, io, panic, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::{getegid, geteuid};

/// An address of every `Network`. Ranks that listen on it connect as ranks on different hosts do.
pub(crate) const ADDRESS: &str = "192.0.2.1";

pub(crate) struct Network {
    _stays_on_its_thread: PhantomData<*const ()>,
}

/// The ports at the two ends of a TCP connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Connection(u16, u16);

/// What a firewall does to a packet.
#[derive(Clone, Copy)]
pub(crate) enum FirewallAction {
    Drop,
    /// It drops the packet, and answers with a reset.
    Reset,
}

/// Fails unless every kind of network fault can be made here. It must be called before the process
/// has a second thread, since only then can a user other than root enter a user namespace.
pub(crate) fn prepare() -> Result<()> {
    if !geteuid().is_root() {
        enter_user_namespace().context("cannot make a user namespace")?;
    }
    Network::isolated(|network| {
        network.run("ss", "--tcp")?;
        network.throttle(1)?;
        network.filter(None, FirewallAction::Reset)
    })
}

impl Network {
    /// Runs `body` on a thread of its own, whose only link is a new loopback.
    pub(crate) fn isolated<R: Send>(body: impl FnOnce(&Self) -> Result<R> + Send) -> Result<R> {
        let inside = || {
            unshare(Namespace::Network).context("cannot make a network namespace")?;
            let network = Self { _stays_on_its_thread: PhantomData };
            network.run("ip", "link set lo up")?;
            network.run("ip", &format!("address add {ADDRESS} dev lo"))?;
            body(&network)
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|p| panic::resume_unwind(p))
    }

    /// Makes all connections share one slow link. Its queue is long enough to drop nothing.
    pub(crate) fn throttle(&self, megabits: u32) -> Result<()> {
        // A packet that is larger than the burst would never pass.
        self.run("ip", "link set lo mtu 9000")?;
        let queue = format!("tbf rate {megabits}mbit burst 16k limit 64m");
        self.run("tc", &format!("qdisc add dev lo root {queue}")).map(drop)
    }

    /// Puts a firewall in the way of one connection, or of all.
    pub(crate) fn filter(&self, only: Option<Connection>, action: FirewallAction) -> Result<()> {
        let ports = |Connection(a, b)| format!("tcp sport . tcp dport {{ {a} . {b}, {b} . {a} }}");
        let packets = only.map(ports).unwrap_or_default();
        let rule = match action {
            FirewallAction::Drop => "drop",
            FirewallAction::Reset => "tcp flags & rst == 0 reject with tcp reset",
        };
        let chain = format!("type filter hook input priority 0; {packets} {rule};");
        self.run("nft", &format!("table ip soak {{ chain input {{ {chain} }}; }}")).map(drop)
    }

    /// Removes the firewall.
    pub(crate) fn heal(&self) -> Result<()> {
        self.run("nft", "delete table ip soak").map(drop)
    }

    /// The connection that has carried the most bytes one way.
    pub(crate) fn busiest(&self) -> Result<Connection> {
        let options = "--tcp --numeric --info --oneline --no-header state established";
        let table = self.run("ss", options)?;
        busiest(&table).with_context(|| format!("no connection has carried anything:\n{table}"))
    }

    fn run(&self, program: &str, arguments: &str) -> Result<String> {
        // Debian leaves the administrator's tools out of other users' paths.
        let path = format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default());
        let output = (Command::new(program).env("PATH", path))
            .args(arguments.split_whitespace())
            .output()
            .with_context(|| format!("cannot run `{program}`"))?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{program} {arguments}` failed: {}", stderr.trim());
        Ok(String::from_utf8(output.stdout)?)
    }
}

/// Reads the table that `ss` prints, where a row has two queue lengths, two addresses, and then
/// counters.
fn busiest(table: &str) -> Option<Connection> {
    let parse = |row: &str| {
        let mut fields = row.split_whitespace().skip(2);
        let mut port = || fields.next()?.rsplit_once(':')?.1.parse().ok();
        let connection = Connection(port()?, port()?);
        let bytes = fields.find_map(|field| field.strip_prefix("bytes_received:"))?;
        Some((bytes.parse::<u64>().ok()?, connection))
    };
    table.lines().filter_map(parse).max_by_key(|&(bytes, _)| bytes).map(|row| row.1)
}

/// Makes this process root of a new user namespace, which gives it no new rights outside.
fn enter_user_namespace() -> io::Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    unshare(Namespace::User)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("0 {group} 1"))
}

enum Namespace {
    Network,
    User,
}

#[cfg(target_os = "linux")]
fn unshare(namespace: Namespace) -> io::Result<()> {
    use rustix::thread::{UnshareFlags, unshare_unsafe};

    let flags = match namespace {
        Namespace::Network => UnshareFlags::NEWNET,
        Namespace::User => UnshareFlags::NEWUSER,
    };
    // SAFETY: the flags do not include `FILES`, so all threads still share their descriptors.
    Ok(unsafe { unshare_unsafe(flags) }?)
}

#[cfg(not(target_os = "linux"))]
fn unshare(_: Namespace) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

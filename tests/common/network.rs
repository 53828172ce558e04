//! Hosts on a switch, made of namespaces. It needs root, iproute2 and nftables.
//!
//! Every command runs inside a namespace, and no link leads out of them, so the machine's own
//! network, name and mounts are never touched. The namespaces have no names: each lives as long as
//! a process that waits on a pipe from the test, so even a killed test leaves none behind.

use std::fmt;
use std::io::{Read, Write};
use std::net::IpAddr;
use std::process::{Child, Command, Stdio};

use tempfile::NamedTempFile;

/// A network stack, a host name and a mount table of one's own.
pub(crate) struct Namespace(Child);

impl Namespace {
    fn new() -> Self {
        let mut holder = Command::new("unshare")
            .args(["--net", "--uts", "--mount", "--propagation=private", "sh", "-c"])
            .arg("echo && exec cat")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("unshare, from util-linux");
        // Until it has spoken it may still be in the machine's own namespaces.
        let spoke = holder.stdout.take().unwrap().read_exact(&mut [0]);
        let namespace = Self(holder);
        spoke.expect("the right to make namespaces");
        namespace
    }

    /// A command that runs its arguments inside.
    pub(crate) fn enter(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--target={}", self.0.id())).args(["--net", "--uts", "--mount", "--"]);
        command
    }

    /// Runs a shell script, every command of which must succeed.
    #[track_caller]
    pub(crate) fn run(&self, script: &str) {
        assert!(self.enter().args(["sh", "-ec", script]).status().unwrap().success(), "{script}");
    }

    /// Hides the file at `path` behind another.
    fn cover(&self, path: &str, text: &str) {
        let mut file = NamedTempFile::new().unwrap();
        writeln!(file, "{text}").unwrap();
        self.run(&format!("mount --bind '{}' {path}", file.path().display()));
    }

    /// A link's state follows its carrier after a delay.
    pub(crate) fn await_link(&self, link: &str) {
        let wait = format!("until ip link show {link} | grep -q 'state UP'; do sleep 0.02; done");
        self.run(&format!("timeout 20 sh -c \"{wait}\""));
    }

    /// How many bytes have left by `link`.
    pub(crate) fn bytes_sent(&self, link: &str) -> u64 {
        let table = std::fs::read_to_string(format!("/proc/{}/net/dev", self.0.id())).unwrap();
        let row = table.lines().find_map(|row| row.trim().strip_prefix(link)?.strip_prefix(':'));
        row.unwrap().split_whitespace().nth(8).unwrap().parse().unwrap()
    }

    /// Drops or rejects what `rules` say to, at one hook of one nftables family.
    pub(crate) fn filter(&self, family: &str, hook: &str, rules: &str) {
        let chain = format!("chain {hook} {{ type filter hook {hook} priority 0; {rules}; }}");
        self.run(&format!("echo 'table {family} test {{ {chain}; }}' | nft --file -"));
    }

    /// Removes every filter.
    pub(crate) fn unfilter(&self) {
        self.run("nft flush ruleset");
    }

    /// Slows what leaves by `link` to a `rate` such as `2mbit`.
    pub(crate) fn throttle(&self, link: &str, rate: &str) {
        self.run(&format!("tc qdisc add dev {link} root tbf rate {rate} burst 32k latency 200ms"));
    }

    /// The local and the remote port of the TCP connection that has received the most bytes.
    pub(crate) fn busiest_connection(&self) -> (u16, u16) {
        let command = "ss --tcp --numeric --info --oneline --no-header state established";
        let table = self.enter().args(command.split(' ')).output().unwrap().stdout;
        // A row has two queue lengths, two addresses, and then counters.
        let parse = |row: &str| {
            let mut fields = row.split_whitespace().skip(2);
            let mut port = || fields.next()?.rsplit_once(':')?.1.parse().ok();
            let ports = (port()?, port()?);
            let bytes = fields.find_map(|field| field.strip_prefix("bytes_received:"))?;
            Some((bytes.parse::<u64>().ok()?, ports))
        };
        String::from_utf8(table).unwrap().lines().filter_map(parse).max().expect("a connection").1
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The addresses that a host has on the switch.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Family {
    V4,
    V6,
    Both,
}

/// A host, which starts as `node-<number>` with no link but loopback.
pub(crate) struct Host {
    pub(crate) inside: Namespace,
    pub(crate) addresses: Vec<IpAddr>,
    number: usize,
}

impl Host {
    pub(crate) fn new(number: usize, family: Family) -> Self {
        let (v4, v6) = (format!("192.0.2.{}", number + 1), format!("2001:db8::{}", number + 1));
        let addresses = match family {
            Family::V4 => vec![v4],
            Family::V6 => vec![v6],
            Family::Both => vec![v4, v6],
        };
        let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
        let host = Self { inside: Namespace::new(), addresses, number };
        host.inside.run(&format!("hostname {host}; ip link set lo up"));
        host.inside.cover("/etc/nsswitch.conf", "hosts: files");
        host.inside.cover("/etc/host.conf", "multi on");
        host
    }

    /// Makes `entries` all that this host can resolve, besides `localhost`. Called once.
    pub(crate) fn resolve(&self, entries: &str) {
        self.inside.cover("/etc/hosts", &format!("127.0.0.1 localhost\n{entries}"));
    }

    /// The lines by which another host's `/etc/hosts` would know this one.
    pub(crate) fn entries(&self) -> String {
        self.addresses.iter().map(|address| format!("{address} {self}\n")).collect()
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node-{}", self.number)
    }
}

/// Hosts whose `eth0` leads to one bridge.
pub(crate) struct Network {
    pub(crate) hosts: Vec<Host>,
    switch: Namespace,
}

impl Network {
    pub(crate) fn of(families: &[Family]) -> Self {
        Self::joining(families.iter().enumerate().map(|(n, &f)| Host::new(n, f)).collect())
    }

    pub(crate) fn joining(hosts: Vec<Host>) -> Self {
        let switch = Namespace::new();
        switch.run("ip link add name switch up type bridge mcast_snooping 0");
        for host in &hosts {
            let far_end = format!("peer name eth0 netns {}", host.inside.0.id());
            switch.run(&format!("ip link add name {host} up master switch type veth {far_end}"));
            for address in &host.addresses {
                let rest = if address.is_ipv4() { "24" } else { "64 nodad" };
                host.inside.run(&format!("ip address add {address}/{rest} dev eth0"));
            }
            host.inside.run("ip link set eth0 up");
            host.inside.await_link("eth0");
            switch.await_link(&host.to_string());
        }
        Self { hosts, switch }
    }

    /// Joins the first two hosts by a cable as well, which is `eth1` on both.
    pub(crate) fn add_rail(&self) {
        let far_end = format!("peer name eth1 netns {}", self.hosts[1].inside.0.id());
        self.hosts[0].inside.run(&format!("ip link add name eth1 type veth {far_end}"));
        for host in &self.hosts[..2] {
            let address = format!("198.51.100.{}/24", host.number + 1);
            host.inside.run(&format!("ip address add {address} dev eth1; ip link set eth1 up"));
        }
        self.hosts[..2].iter().for_each(|host| host.inside.await_link("eth1"));
    }

    /// Silently drops every packet to or from one host.
    pub(crate) fn cut_off(&self, host: usize) {
        let port = &self.hosts[host];
        let rules = format!(r#"iifname "{port}" drop; oifname "{port}" drop"#);
        self.switch.filter("bridge", "forward", &rules);
    }

    pub(crate) fn heal(&self) {
        self.switch.run("nft delete table bridge test");
    }
}

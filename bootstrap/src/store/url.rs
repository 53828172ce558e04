//! The values of the `store` key. Nothing here prints a password.

use std::fmt;
use std::path::PathBuf;

use super::StoreAddress;

#[derive(Clone, Debug)]
pub(crate) enum StoreUrl {
    Tcp(StoreAddress),
    File(PathBuf),
    Redis(RedisUrl),
}

impl StoreUrl {
    /// The error says what was expected, and repeats none of the input.
    pub(crate) fn parse(url: &str) -> Result<Self, String> {
        let (scheme, rest) = url.trim().split_once("://").unwrap_or_default();
        match scheme.to_ascii_lowercase().as_str() {
            "tcp" => StoreAddress::from_url(url).map(Self::Tcp),
            "file" if rest.starts_with('/') => Ok(Self::File(rest.into())),
            "file" => Err("expected file:///folder, with an absolute path".into()),
            "redis" => RedisUrl::parse(url).map(Self::Redis),
            _ => Err("expected tcp://host:port, file:///folder or redis://host:port".into()),
        }
    }
}

/// `redis://[[user]:password@]host[:port][/database]`.
#[derive(Clone)]
pub(crate) struct RedisUrl {
    pub address: StoreAddress,
    #[cfg(feature = "redis")]
    pub with_password: String,
}

impl RedisUrl {
    pub(super) fn parse(url: &str) -> Result<Self, String> {
        const EXPECTED: &str = "expected redis://[[user]:password@]host[:port][/database], with \
                                an IPv6 address in brackets and a password percent-encoded";
        let (scheme, rest) = url.trim().split_once("://").ok_or(EXPECTED)?;
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (server, database) = rest.split_once('/').unwrap_or((rest, ""));
        let (host, port) =
            server.rsplit_once(':').filter(|_| !server.ends_with(']')).unwrap_or((server, "6379"));
        let sound = scheme.eq_ignore_ascii_case("redis")
            && !login.contains(['/', '?', '#'])
            && host.contains(':') == host.ends_with(']')
            && (database.is_empty() || database.parse::<u16>().is_ok());
        Ok(Self {
            address: StoreAddress::new(host, port).ok().filter(|_| sound).ok_or(EXPECTED)?,
            #[cfg(feature = "redis")]
            with_password: url.trim().into(),
        })
    }
}

impl fmt::Display for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "redis://{}", self.address.authority())
    }
}

impl fmt::Debug for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

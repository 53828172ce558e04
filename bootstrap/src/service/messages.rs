//! What an outsider and a rank's service tell each other over TCP, after the handshake.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use tenon_transport_core::{Error, ErrorKind, Result};

use super::Listing;
use crate::auth::Nonce;
use crate::config::JobSettings;
use crate::rendezvous::Invitation;
use crate::report::{Fate, RankReport};

pub(super) const MAX_REQUEST: usize = 16 << 10;
/// Enough for a listing of every rank of the largest world.
pub(super) const MAX_REPLY: usize = 32 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Where do the live ranks listen?
    Members,
    /// The sender waits to be admitted, for as long as this connection lasts.
    Apply(Application),
    /// The sender has its invitation, and is on its way to the rendezvous.
    Accept,
    /// What is this rank doing? `token` counts only in a job with no secret.
    Inspect { token: Option<Nonce>, with_listings: bool },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Members(Vec<Vec<SocketAddr>>),
    /// The application or the inspection is refused, for good.
    Refused(Error),
    /// The applicant is to be this rank of the new world.
    Invited(usize, Invitation),
    /// The members have agreed to take the new world.
    Admitted,
    /// They have not, through no fault of the applicant, which goes on waiting.
    Postponed,
    Report(RankReport, Vec<(Listing, Option<Fate>)>),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Application {
    /// The number that it asks for, unless any will do.
    pub rank: Option<usize>,
    /// The keys that all ranks must agree on, and its values.
    shared: Vec<(String, String)>,
}

impl Application {
    pub(crate) fn new(settings: &JobSettings) -> Self {
        let shared = settings.shared().into_iter().map(|(key, value)| (key.into(), value));
        Self { rank: settings.wanted_rank(), shared: shared.collect() }
    }

    /// Fails if the applicant differs from a member that has `settings`.
    pub(super) fn check(&self, settings: &JobSettings) -> Result<()> {
        for (key, ours) in settings.shared() {
            if let Some((_, theirs)) = self.shared.iter().find(|it| it.0 == key && it.1 != ours) {
                let message = format!(
                    "the running job has {key}={ours}, but this process has {key}={theirs}; give \
                     it the job's value"
                );
                return Err(Error::new(ErrorKind::Rendezvous, message));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tenon_test_support::golden::{assert_variants, error};

    use super::*;
    use crate::auth::Endpoint;

    #[test]
    fn requests_and_replies_keep_their_bytes() {
        let application = Application { rank: Some(3), shared: vec![("k".into(), "v".into())] };
        assert_variants(&[
            (Request::Members, "00"),
            (Request::Apply(application), "01 0103 01016b0176"),
            (Request::Accept, "02"),
            (Request::Inspect { token: None, with_listings: true }, "03 00 01"),
        ]);
        let leader = Endpoint { rank: 1, addresses: vec![] };
        let invitation = Invitation { run: [7; 16], leader, ranks: vec![0, 1], newcomers: vec![0] };
        assert_variants(&[
            (Reply::Members(vec![vec![([127, 0, 0, 1], 5000).into()]]), "00 01 01007f0000018827"),
            (Reply::Refused(error()), "01 0701650102"),
            (Reply::Invited(0, invitation), &format!("02 00 {} 0100 020001 0100", "07".repeat(16))),
            (Reply::Admitted, "03"),
            (Reply::Postponed, "04"),
            (Reply::Report(RankReport::default(), vec![]), "05 00 00 00 00"),
        ]);
    }
}

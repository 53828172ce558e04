//! What the program that started this process says about the job.

use super::keys::{MAX_SIZE, Values};
use super::{Environment, invalid, printable, values};
use crate::Result;
use crate::store::StoreAddress;

/// Fills in the rank, size and store that `values` lacks from torchrun's variables, which
/// `tenon run` sets too. A variable that is not needed is not read, and so cannot be wrong.
pub(super) fn complete(values: &mut Values, has_store: bool, env: &Environment) -> Result<()> {
    let number = |name: &str, range| {
        let parse = |text| {
            values::integer(text, range)
                .map_err(|hint| invalid(format!("bad {name} `{}`: {hint}", printable(text))))
        };
        env.get(name).map(parse).transpose()
    };
    if values.rank.is_none() {
        values.rank = number("RANK", 0..=MAX_SIZE - 1)?;
    }
    if values.size.is_none() {
        values.size = number("WORLD_SIZE", 1..=MAX_SIZE)?;
    }
    if values.store.is_none() && !has_store && values.size.is_some_and(|size| size > 1) {
        values.store = master(env)?;
    }
    Ok(())
}

/// Whether torchrun's agent already serves the store at `address`, so that rank 0 must not.
pub(super) fn serves(address: &StoreAddress, env: &Environment) -> bool {
    env.get("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|text| text.eq_ignore_ascii_case("true"))
        && env.get("MASTER_PORT").is_none_or(|port| port.trim().parse() == Ok(address.port()))
}

fn master(env: &Environment) -> Result<Option<StoreAddress>> {
    match (env.get("MASTER_ADDR"), env.get("MASTER_PORT")) {
        (Some(host), Some(port)) => StoreAddress::new(host, port).map(Some).map_err(|hint| {
            let (host, port) = (printable(host), printable(port));
            invalid(format!("bad MASTER_ADDR `{host}` or MASTER_PORT `{port}`: {hint}"))
        }),
        (Some(_), None) => Err(invalid("MASTER_ADDR is set; set MASTER_PORT to a free port there")),
        (None, Some(_)) => Err(invalid("MASTER_PORT is set; set MASTER_ADDR to rank 0's host")),
        (None, None) => Ok(None),
    }
}

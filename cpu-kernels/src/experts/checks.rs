//! The checks of the experts' arguments, which the CPU's layer shares with the GPU's.

use tenon_transport_core::{Error, Result};

use super::{Activation, Gate};

/// The most experts that a token can pick in one process.
pub(super) const MOST_PICKS: usize = 256;

/// Checks the shapes of `up` and `down`, each as its groups, `n` and `k`, and what comes between them.
///
/// # Errors
/// Those of [`Experts::new`](super::Experts::new).
pub fn experts(up: [usize; 3], down: [usize; 3], gate: Gate, activation: Activation) -> Result<()> {
    let [experts, hidden, inner] = down;
    let (rows, holds) = match gate {
        Gate::None => (inner, "with no gate"),
        _ => (inner.saturating_mul(2), "to hold the gate as well"),
    };
    if up != [experts, rows, hidden] {
        let show = |[a, b, c]: [usize; 3]| format!("{a} × {b} × {c}");
        return Err(Error::invalid_argument(format!(
            "`up` is {}, but `down` is {}, so {holds} it must be {}",
            show(up),
            show(down),
            show([experts, rows, hidden])
        )));
    }
    if hidden == 0 || inner == 0 {
        return Err(Error::invalid_argument(format!(
            "`down` has matrices of {hidden} × {inner}, but neither size may be zero"
        )));
    }
    activation.check(gate)
}

/// Checks the `length` of the bias of the weights `name`, if they have one.
///
/// # Errors
/// `InvalidArgument` unless it has a value for each of the `rows` of each of the `experts`.
pub fn bias(name: &str, length: Option<usize>, experts: usize, rows: usize) -> Result<()> {
    match length.filter(|&length| experts.checked_mul(rows) != Some(length)) {
        None => Ok(()),
        Some(length) => Err(Error::invalid_argument(format!(
            "the bias of `{name}` has {length} values, but must have {rows} for each of {experts} \
             experts"
        ))),
    }
}

/// Checks the lengths of a call's tokens, ids, weights and output, and returns each token's picks.
///
/// # Errors
/// `InvalidArgument` if they do not fit together. `hidden` must not be zero.
pub fn top_k(hidden: usize, [tokens, ids, weights, output]: [usize; 4]) -> Result<usize> {
    let count = tokens / hidden;
    let top_k = ids.checked_div(count).unwrap_or(0);
    Err(Error::invalid_argument(if tokens != count * hidden {
        format!("`tokens` has {tokens} values, which is no multiple of the experts' {hidden}")
    } else if output != tokens {
        format!("`output` has {output} values, but `tokens` has {tokens}")
    } else if ids != count * top_k {
        format!("`ids` has {ids} entries, but each of the {count} tokens must have as many")
    } else if weights != ids {
        format!("`weights` has {weights} entries, but `ids` has {ids}")
    } else if top_k > MOST_PICKS {
        format!("`ids` has {top_k} entries for each token, but may have at most {MOST_PICKS}")
    } else {
        return Ok(top_k);
    }))
}

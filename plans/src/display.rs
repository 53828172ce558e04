//! Formats steps for `tenon plan` and for the checker's messages.

use std::fmt;

use super::{Area, Form, Range, Step};

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.area {
            Area::Input => f.write_str("input"),
            Area::Output => f.write_str("output"),
            Area::Scratch => f.write_str("scratch"),
            // `tenon plan --json` has been released with this spelling.
            Area::Shared(rank) => write!(f, "board{rank}"),
        }?;
        match self.cells() {
            1 => write!(f, "[{}]", self.cell),
            cells => write!(f, "[{}..{}]", self.cell, self.cell.saturating_add(cells)),
        }?;
        match self.form {
            Form::Element => Ok(()),
            Form::Wide => f.write_str(" as f32"),
            Form::Packed(ranks) => write!(f, " packed for {ranks} ranks"),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Send { peer, from, .. } => write!(f, "send {from} to rank {peer}"),
            Self::Recv { peer, into, .. } => write!(f, "receive {into} from rank {peer}"),
            Self::RecvReduce { peer, with, into, .. } => {
                write!(f, "receive from rank {peer} and reduce with {with} into {into}")
            }
            Self::Join => f.write_str("join"),
            Self::Copy { from, into } => write!(f, "copy {from} to {into}"),
            Self::Reduce { from, with, into } => write!(f, "reduce {from} with {with} into {into}"),
            Self::Finish(range) => write!(f, "finish {range}"),
            Self::Fold { operands, into } => {
                write!(f, "fold {} operands into {into}", operands.len())
            }
            Self::Merge { operands, into } => {
                write!(f, "merge {} operands into {into}", operands.len())
            }
            Self::Signal { phase } => write!(f, "signal phase {phase}"),
            Self::Wait { peer, phase } => write!(f, "wait for phase {phase} of rank {peer}"),
        }
    }
}

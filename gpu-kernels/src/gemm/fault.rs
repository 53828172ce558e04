//! The error for wrong offsets or counts in device memory, which only the kernel can find.

use tenon_transport_core::Error;

use super::invalid;

/// Describes the fault that `kernels/gemm_tiles.cuh` records.
pub(super) fn explain([group, start, end, count, rows]: [u64; 5]) -> Error {
    let next = group + 1;
    let cause = match end.checked_sub(start) {
        None => format!(
            "`offsets[{next}]` is {end}, but `offsets[{group}]` is {start}: offsets must not \
             decrease"
        ),
        Some(_) if end > rows => {
            format!("`offsets[{next}]` is {end}, but `x` and `y` have {rows} rows")
        }
        Some(room) => {
            format!("`counts[{group}]` is {count}, but the group has room for {room} rows")
        }
    };
    invalid(format!(
        "{cause}; the GPU found that in an earlier call, so correct that call's layout and \
         compute its `y` again"
    ))
}

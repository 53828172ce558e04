//! Gives each kernel an `Entry` of `tools/stand-ins/gpu/thread.h`, through which the stand-in can
//! call it without knowing the type of its parameters.

/// Rewrites preprocessed source, in which macros have already stamped out their kernels. Each kernel
/// also gets the `attributes`.
pub(super) fn add(source: &str, attributes: &str) -> Option<String> {
    let mut pieces = source.split("__global__");
    let mut text = pieces.next()?.to_owned();
    for piece in pieces {
        let (head, body) = piece.split_once('{')?;
        let (signature, bounds) = match head.split_once("__launch_bounds__") {
            Some((before, rest)) => {
                let (bounds, after) = parenthesised(rest)?;
                (format!("{before}{after}"), bounds)
            }
            None => (head.to_owned(), "1024"),
        };
        let name = signature.split_once('(')?.0.split_whitespace().last()?;
        // On one line, so that the rest keep their numbers.
        let declaration = format!(
            r#"{signature}; extern "C" [[gnu::visibility("default")]] const ::stand_in::Entry
            entry_{name} = ::stand_in::entry_of<{name}>({name}, {bounds}); extern "C""#
        );
        text += &format!("{} {attributes} {signature}{{{body}", declaration.replace('\n', " "));
    }
    Some(text)
}

/// Splits `(inside) after`.
fn parenthesised(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_start().strip_prefix('(')?;
    let mut depth = 1;
    let end = text.find(|c| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        depth == 0
    })?;
    Some((&text[..end], &text[end + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kernel_gets_an_entry_with_its_bounds_and_lines_keep_their_numbers() {
        let source = "extern \"C\" __global__ void __launch_bounds__(2 * (N + 1))\n sum(P p) {}\n\
            extern \"C\" __global__ void copy(Q q) {}";
        let text = add(source, "").unwrap();
        assert!(text.contains("entry_sum = ::stand_in::entry_of<sum>(sum, 2 * (N + 1));"));
        assert!(text.contains("entry_copy = ::stand_in::entry_of<copy>(copy, 1024);"));
        assert_eq!(text.lines().count(), source.lines().count());
    }
}

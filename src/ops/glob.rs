//! Shell patterns over tensors' names.

/// Whether `name` is `pattern`, or matches it: `*` is any text, `?` any character, and `[a-c]` or
/// `[!a-c]` one in or not in a set. Dots and slashes are ordinary characters.
pub(super) fn matches(pattern: &str, name: &str) -> bool {
    if pattern == name {
        return true;
    }
    let (mut pattern, mut name) = (pattern, name.chars());
    // Only the latest star need ever take more, so the work is bounded by the lengths' product.
    let mut retry = None;
    loop {
        if let Some(rest) = pattern.strip_prefix('*') {
            (pattern, retry) = (rest, Some((rest, name.clone())));
            continue;
        }
        let Some(next) = name.next() else { return pattern.is_empty() };
        match (step(pattern, next), &mut retry) {
            (Some(rest), _) => pattern = rest,
            (None, Some((after_star, untaken))) => {
                untaken.next();
                (pattern, name) = (after_star, untaken.clone());
            }
            (None, None) => return false,
        }
    }
}

/// What is left of `pattern`, if its first part matches `c`.
fn step(pattern: &str, c: char) -> Option<&str> {
    if let Some((set, rest)) = pattern.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        let members = set.strip_prefix(['!', '^']);
        return (contains(members.unwrap_or(set), c) != members.is_some()).then_some(rest);
    }
    pattern.strip_prefix([c, '?'])
}

fn contains(set: &str, c: char) -> bool {
    let mut members = set.chars();
    while let Some(low) = members.next() {
        let is_range = members.as_str().strip_prefix('-').is_some_and(|high| !high.is_empty());
        let high = if is_range { members.nth(1) } else { None };
        if (low..=high.unwrap_or(low)).contains(&c) {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_names() {
        let name = "h.12.attn/é.bias";
        for pattern in ["*", "h.*.bias", "h.1[0-3].*", "h.?[!3].*/?.*", "*.*s**", "*[x2-]*", name] {
            assert!(matches(pattern, name), "{pattern}");
        }
        for pattern in ["", "h", "*.bia", "h.1[3-9].*", "h.[^1]*", "?h*", "*[", "H*"] {
            assert!(!matches(pattern, name), "{pattern}");
        }
        assert!(matches("w[0]", "w[0]") && matches("w[*", "w[0]") && matches("*", ""));
    }

    #[test]
    fn many_stars_do_not_backtrack_for_ever() {
        assert!(!matches(&format!("{}b", "*a".repeat(50)), &"a".repeat(1000)));
    }
}

//! Rules that rename many tensors at once.

use std::borrow::Cow;
use std::collections::HashMap;

use regex_lite::Regex;

use crate::error::{Quoted, Result, bail, error};

/// Rules that rename many tensors at once, in a [conversion](crate::ops::ConvertOptions::rename),
/// an [edit](crate::Edit::rename_all) or a [comparison](crate::ops::DiffOptions::rename).
///
/// A name passes through the rules in order. A pattern chooses its tensors by the names that they
/// had before any pattern applied, so two patterns can swap names. One that matches none of those
/// is tried on the results of the patterns before it.
///
/// It is an error if a rule matches nothing, or if two tensors end with one name.
///
/// ```
/// use tensorfile::Renaming;
///
/// let renaming = Renaming::new().strip_prefix("model.").regex(r"layers\.(\d+)", "blk.$1")?;
/// assert_eq!(renaming.apply(["model.layers.7.bias", "head"])?, ["blk.7.bias", "head"]);
/// # Ok::<(), tensorfile::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Renaming(Vec<Rule>);

#[derive(Clone, Debug)]
enum Rule {
    StripPrefix(String),
    Replace(Regex, String),
}

impl Renaming {
    /// Changes no name.
    pub fn new() -> Self {
        Self::default()
    }

    /// Removes `prefix` from the names that start with it.
    pub fn strip_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.0.push(Rule::StripPrefix(prefix.into()));
        self
    }

    /// Replaces every match of `pattern`, which has the syntax of the `regex-lite` crate: Perl's,
    /// without look-around or backreferences.
    ///
    /// In `replacement`, a group is `$1`, `${name}`, `\1` or `\g<name>`, and `$$` is a dollar sign.
    /// Fails if the pattern is not valid, or lacks such a group.
    pub fn regex(mut self, pattern: &str, replacement: &str) -> Result<Self> {
        let regex = Regex::new(pattern).map_err(|why| {
            error!(InvalidInput, "`{pattern}` is not a valid regular expression: {why}")
        })?;
        let replacement = braced(replacement, &regex)?;
        self.0.push(Rule::Replace(regex, replacement));
        Ok(self)
    }

    /// Whether there are no rules.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The new name of each of `names`, in order.
    pub fn apply<'n>(&self, names: impl IntoIterator<Item = &'n str>) -> Result<Vec<Cow<'n, str>>> {
        let old: Vec<&str> = names.into_iter().collect();
        let mut new: Vec<Cow<'_, str>> = old.iter().map(|&name| name.into()).collect();
        if self.is_empty() {
            return Ok(new);
        }
        let mut before_patterns = new.clone();
        for rule in &self.0 {
            let matching = |names: &[Cow<'_, str>]| -> Vec<usize> {
                (0..names.len()).filter(|&index| rule.matches(&names[index])).collect()
            };
            let mut chosen = matching(&new);
            if let Rule::Replace(..) = rule {
                let matched_before = matching(&before_patterns);
                if !matched_before.is_empty() {
                    chosen.retain(|index| matched_before.binary_search(index).is_ok());
                }
            }
            if chosen.is_empty() {
                let example = new.first().map(|name| format!("; the first is {}", Quoted(name)));
                bail!(UnknownName, "no tensor's name {rule}{}", example.unwrap_or_default());
            }
            for index in chosen {
                new[index] = rule.apply(&new[index]).into();
                if let Rule::StripPrefix(_) = rule {
                    before_patterns[index] = rule.apply(&before_patterns[index]).into();
                }
            }
        }
        check_names(&old, &new)?;
        Ok(new)
    }
}

impl Rule {
    fn matches(&self, name: &str) -> bool {
        match self {
            Self::StripPrefix(prefix) => name.starts_with(prefix),
            Self::Replace(regex, _) => regex.is_match(name),
        }
    }

    fn apply(&self, name: &str) -> String {
        match self {
            Self::StripPrefix(prefix) => name.strip_prefix(prefix).unwrap_or(name).to_owned(),
            Self::Replace(regex, replacement) => regex.replace_all(name, replacement).into_owned(),
        }
    }
}

impl std::fmt::Display for Rule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::StripPrefix(prefix) => write!(f, "starts with {}", Quoted(prefix)),
            Self::Replace(regex, _) => write!(f, "matches `{regex}`"),
        }
    }
}

/// Writes each reference to a group as `${group}`. The regex crates would take `$1_a` for a group
/// called `1_a`, and replace a group that does not exist with nothing.
fn braced(replacement: &str, regex: &Regex) -> Result<String> {
    let special = Regex::new(r"[$\\](\d+)|\$(\w+)|\$\{(\w+)\}|\\g<(\w+)>|\$\$?|\\\W")
        .expect("the pattern is valid");
    let (mut template, mut end) = (String::new(), 0);
    for found in special.captures_iter(replacement) {
        let whole = found.get(0).expect("a match has a whole");
        template += &replacement[end..whole.start()];
        end = whole.end();
        let Some(group) = found.iter().skip(1).flatten().next().map(|group| group.as_str()) else {
            template += if whole.as_str().ends_with('$') { "$$" } else { &whole.as_str()[1..] };
            continue;
        };
        let is_numbered = group.parse().is_ok_and(|number: usize| number < regex.captures_len());
        if !is_numbered && !regex.capture_names().any(|name| name == Some(group)) {
            bail!(InvalidInput, "`{replacement}` uses the group {group}, which `{regex}` lacks");
        }
        template += &format!("${{{group}}}");
    }
    Ok(template + &replacement[end..])
}

fn check_names(old: &[&str], new: &[Cow<'_, str>]) -> Result<()> {
    let mut owners = HashMap::new();
    for (&old, new) in old.iter().zip(new) {
        if new.is_empty() && !old.is_empty() {
            bail!(InvalidInput, "renaming would leave {} with no name", Quoted(old));
        }
        if let Some(other) = owners.insert(new, old) {
            let (other, old, new) = (Quoted(other), Quoted(old), Quoted(new));
            bail!(InvalidInput, "renaming would give both {other} and {old} the name {new}");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn renamed(rules: &[(&str, &str)], names: &str) -> Result<String> {
        let add = |all: Renaming, &(pattern, replacement)| all.regex(pattern, replacement);
        Ok(rules.iter().try_fold(Renaming::new(), add)?.apply(names.split(' '))?.join(" "))
    }

    #[test]
    fn groups_are_written_as_in_rust_or_python() {
        for replacement in ["$1_x", "${1}_x", r"\1_x", r"\g<1>_x", "${n}_x", r"\g<n>_x"] {
            assert_eq!(renamed(&[(r"l(?P<n>\d)", replacement)], "l1.l2 m").unwrap(), "1_x.2_x m");
        }
        assert_eq!(renamed(&[("a", r"$$1\.\$\\$")], "a").unwrap(), r"$1.$\$");
    }

    #[test]
    fn patterns_swap_combine_and_chain() {
        let swap = [(r"^q\.(.*)", "k.$1"), (r"^k\.(.*)", "q.$1")];
        assert_eq!(renamed(&swap, "q.w k.w v.w").unwrap(), "k.w q.w v.w");
        let overlapping = [(r"layers\.(\d+)\.", "blk.$1."), (r"\.mlp\.", ".ffn_")];
        assert_eq!(renamed(&overlapping, "layers.0.mlp.up").unwrap(), "blk.0.ffn_up");
        assert_eq!(renamed(&[("a", "b"), ("b", "c")], "a x").unwrap(), "c x");
    }

    #[test]
    fn patterns_see_names_without_their_prefixes() {
        let stripped = Renaming::new().strip_prefix("module.").strip_prefix("model.");
        let names = stripped.regex("^h", "blk").unwrap().apply(["module.model.h0", "h1"]).unwrap();
        assert_eq!(names, ["blk0", "blk1"]);
    }

    #[test]
    fn mistakes_are_errors() {
        for (rule, complaint) in [
            (("(", ""), "`(` is not a valid"),
            (("(a)", "$2"), "group 2"),
            (("a", "$name"), "group name"),
            (("z", "y"), r#"no tensor's name matches `z`; the first is "a""#),
            (("a", "b"), r#"both "a" and "b" the name "b""#),
            (("a", ""), r#""a" with no name"#),
        ] {
            let message = renamed(&[rule], "a b").unwrap_err().to_string();
            assert!(message.contains(complaint), "{message}");
        }
    }
}

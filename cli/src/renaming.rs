//! The flags that rename many tensors, which `convert`, `edit` and `diff` share.

use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches};
use tensorfile::Renaming;

#[derive(Clone)]
pub enum Rule {
    Regex(String, String),
    StripPrefix(String),
}

/// The rules in the order of their flags, which derived arguments would forget.
#[derive(Clone)]
pub struct Rules(pub Vec<Rule>);

impl Rules {
    pub fn renaming(&self) -> tensorfile::Result<Renaming> {
        self.0.iter().try_fold(Renaming::new(), |renaming, rule| match rule {
            Rule::Regex(pattern, replacement) => renaming.regex(pattern, replacement),
            Rule::StripPrefix(prefix) => Ok(renaming.strip_prefix(prefix)),
        })
    }

    /// Each rule that was given, with its position among the arguments.
    pub fn positioned(matches: &ArgMatches) -> Vec<(usize, Rule)> {
        let values = |id| -> Vec<(usize, &String)> {
            let positions = matches.indices_of(id).into_iter().flatten();
            positions.zip(matches.get_many(id).into_iter().flatten()).collect()
        };
        let mut rules = Vec::new();
        for &[(position, pattern), (_, replacement)] in values("rename-regex").as_chunks().0 {
            rules.push((position, Rule::Regex(pattern.clone(), replacement.clone())));
        }
        for (position, prefix) in values("strip-prefix") {
            rules.push((position, Rule::StripPrefix(prefix.clone())));
        }
        rules.sort_by_key(|&(position, _)| position);
        rules
    }
}

impl Args for Rules {
    fn augment_args(command: clap::Command) -> clap::Command {
        let flag = |name: &'static str| Arg::new(name).long(name).action(ArgAction::Append);
        command.args([
            flag("rename-regex")
                .value_names(["PATTERN", "REPLACEMENT"])
                .help(r"Replace each match in the tensors' names, with $1 or \1 for a group"),
            flag("strip-prefix")
                .value_name("P")
                .help("Remove a prefix from the names that have it"),
        ])
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Rules {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(Self::positioned(matches).into_iter().map(|(_, rule)| rule).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|rules| *self = rules)
    }
}

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches};
use clap_lex::OsStrExt;
use tensorfile::{Value, ops};

use crate::input::{Opening, require_path};
use crate::outcome::{Failure, Outcome, Status};
use crate::parse::pair;
use crate::progress::writing_bar;
use crate::renaming::Rules;
use crate::writing::Writing;

#[derive(Args)]
pub struct Edit {
    /// A safetensors, GGUF or NumPy file, or a model's folder
    path: PathBuf,
    #[command(flatten)]
    changes: Changes,
    /// Change the file itself, through a journal; no other program may have it open
    #[arg(long, conflicts_with = "output")]
    in_place: bool,
    /// Save the result here, and leave the original alone
    #[arg(long, short, value_name = "DST")]
    output: Option<PathBuf>,
    /// Make a change to one of some tied tensors change them all
    #[arg(long)]
    keep_ties: bool,
    #[command(flatten)]
    writing: Writing,
    #[command(flatten)]
    opening: Opening,
}

impl Edit {
    pub fn run(self) -> Outcome {
        if self.changes.0.is_empty() && self.output.is_none() && !self.writing.drop_unread {
            return Err(Failure::new("nothing to change; see `tensorfile edit --help`"));
        }
        let Writing { max_shard_size, no_clobber, weights_only, drop_unread } = self.writing;
        if self.output.is_none() && (no_clobber || max_shard_size.is_some()) {
            return Err(Failure::new("--no-clobber and --max-shard-size need --output"));
        }
        self.output.as_deref().map(require_path).transpose()?;
        let mut edit = self.opening.access.begin_edit(&self.path, self.in_place)?;
        for change in &self.changes.0 {
            self.apply(change, &mut edit)?;
        }
        edit.set_keep_ties(self.keep_ties);
        edit.set_no_clobber(no_clobber);
        edit.set_weights_only(weights_only);
        edit.set_drop_unread(drop_unread);
        max_shard_size.into_iter().for_each(|bytes| edit.set_max_shard_size(bytes));
        edit.set_progress(writing_bar("writing"));
        match &self.output {
            Some(output) => edit.commit_to(output)?,
            None => edit.commit()?,
        }
        Ok(Status::Fine)
    }

    fn apply(&self, change: &Change, edit: &mut tensorfile::Edit<'_>) -> Outcome<()> {
        match change {
            // Opening it again would meet our own lock.
            Change::Set(name, file) if is_same_file(file, &self.path) => {
                edit.set(name, ops::tensor_for(edit.original(), name)?);
            }
            Change::Set(name, file) => {
                edit.set(name, ops::tensor_for(&self.opening.open(file)?, name)?)
            }
            Change::Remove(name) => edit.remove(name)?,
            Change::Rename(from, to) => edit.rename(from, to)?,
            Change::RenameAll(rules) => edit.rename_all(&rules.renaming()?)?,
            Change::Meta(key, text) => {
                let value = match edit.metadata().get(key) {
                    Some(old) => ops::parse_like(text, old)
                        .map_err(|error| Failure::new(format_args!("key {key:?}: {error}")))?,
                    None => text.as_str().into(),
                };
                edit.set_metadata(key, value)?;
            }
            Change::MetaFile(key, file) => {
                let text = fs::read_to_string(file).map_err(|error| {
                    Failure::new(format_args!("{}: cannot read the file: {error}", file.display()))
                })?;
                self.apply(&Change::Meta(key.clone(), text), edit)?;
            }
            Change::TypedMeta(key, value) => edit.set_typed_metadata(key, value.clone())?,
            Change::RemoveMeta(key) => edit.remove_metadata(key)?,
        }
        Ok(())
    }
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    fs::canonicalize(a).is_ok_and(|a| fs::canonicalize(b).is_ok_and(|b| a == b))
}

#[derive(Clone)]
enum Change {
    Set(String, PathBuf),
    Remove(String),
    Rename(String, String),
    RenameAll(Rules),
    Meta(String, String),
    MetaFile(String, PathBuf),
    TypedMeta(String, Value),
    RemoveMeta(String),
}

/// The changes in the order of their flags, which derived arguments would forget.
struct Changes(Vec<Change>);

impl Changes {
    fn flags() -> [Arg; 7] {
        let flag = |name: &'static str, value_name: &'static str, help: &'static str| {
            Arg::new(name).long(name).value_name(value_name).help(help).action(ArgAction::Append)
        };
        [
            flag(
                "set",
                "NAME=FILE",
                "Add or replace a tensor with FILE's only one, or its one of that name",
            )
            .value_parser(name_and_file(Change::Set)),
            flag("remove", "NAME", "Remove a tensor")
                .value_parser(|name: &str| Ok::<_, String>(Change::Remove(name.to_owned()))),
            flag("rename", "A=B", "Rename a tensor")
                .value_parser(|text: &str| pair(text).map(|(from, to)| Change::Rename(from, to))),
            flag(
                "meta",
                "K=V",
                "Set a key of the metadata; in GGUF it keeps its type, or gets the standard one",
            )
            .value_parser(|text: &str| pair(text).map(|(key, text)| Change::Meta(key, text))),
            flag("meta-file", "KEY=FILE", "Like --meta, with the text of a file as the value")
                .value_parser(name_and_file(Change::MetaFile)),
            flag(
                "typed-meta",
                "K=TYPE:V",
                "Set a GGUF key with a type, as in u32:4096 or bool:true",
            )
            .value_parser(typed_meta),
            flag("remove-meta", "K", "Remove a key of the metadata")
                .value_parser(|key: &str| Ok::<_, String>(Change::RemoveMeta(key.to_owned()))),
        ]
    }
}

impl Args for Changes {
    fn augment_args(command: clap::Command) -> clap::Command {
        Rules::augment_args(command.args(Self::flags()))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Changes {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |flag: &Arg| {
            let id = flag.get_id().as_str();
            Some(matches.indices_of(id)?.zip(matches.get_many::<Change>(id)?))
        };
        let flags = Self::flags();
        let single =
            flags.iter().filter_map(given).flatten().map(|(at, change)| (at, change.clone()));
        let rules = Rules::positioned(matches).into_iter();
        let rules = rules.map(|(at, rule)| (at, Change::RenameAll(Rules(vec![rule]))));
        let mut changes: Vec<_> = single.chain(rules).collect();
        changes.sort_by_key(|&(position, _)| position);
        // Rules that follow one another are one renaming, so that they can swap names.
        changes.dedup_by(|(_, next), (_, last)| match (last, next) {
            (Change::RenameAll(rules), Change::RenameAll(more)) => {
                rules.0.append(&mut more.0);
                true
            }
            _ => false,
        });
        Ok(Self(changes.into_iter().map(|(_, change)| change).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|changes| *self = changes)
    }
}

fn name_and_file(change: fn(String, PathBuf) -> Change) -> impl TypedValueParser<Value = Change> {
    OsStringValueParser::new().try_map(move |text: OsString| -> Result<_, &str> {
        let (name, file) = text.split_once("=").ok_or("it has no `=`")?;
        Ok(change(name.to_str().ok_or("the name is not UTF-8")?.to_owned(), file.into()))
    })
}

fn typed_meta(text: &str) -> Result<Change, String> {
    let types: [(&str, Value); 12] = [
        ("string", "".into()),
        ("bool", false.into()),
        ("u8", 0u8.into()),
        ("i8", 0i8.into()),
        ("u16", 0u16.into()),
        ("i16", 0i16.into()),
        ("u32", 0u32.into()),
        ("i32", 0i32.into()),
        ("u64", 0u64.into()),
        ("i64", 0i64.into()),
        ("f32", 0f32.into()),
        ("f64", 0f64.into()),
    ];
    let (key, typed) = pair(text)?;
    let (name, text) = typed.split_once(':').ok_or("it has no `:` after the type")?;
    let Some((_, like)) = types.iter().find(|(known, _)| *known == name) else {
        return Err(format!("the types are {}", types.map(|(name, _)| name).join(", ")));
    };
    let value = ops::parse_like(text, like).map_err(|error| error.to_string())?;
    Ok(Change::TypedMeta(key, value))
}

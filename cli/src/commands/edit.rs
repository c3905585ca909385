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
    #[command(flatten)]
    opening: Opening,
}

impl Edit {
    pub fn run(self) -> Outcome {
        if self.changes.0.is_empty() && self.output.is_none() {
            return Err(Failure::new("nothing to change; see `tensorfile edit --help`"));
        }
        self.output.as_deref().map(require_path).transpose()?;
        let mut edit = self.opening.access.begin_edit(&self.path, self.in_place)?;
        for change in &self.changes.0 {
            self.apply(change, &mut edit)?;
        }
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
            Change::Meta(key, text) => {
                let value = match edit.metadata().get(key) {
                    Some(old) => ops::parse_like(text, old)
                        .map_err(|error| Failure::new(format_args!("key {key:?}: {error}")))?,
                    None => text.as_str().into(),
                };
                edit.set_metadata(key, value)?;
            }
            Change::TypedMeta(key, value) => edit.set_metadata(key, value.clone())?,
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
    Meta(String, String),
    TypedMeta(String, Value),
    RemoveMeta(String),
}

/// The changes in the order of their flags, which derived arguments would forget.
struct Changes(Vec<Change>);

impl Changes {
    fn flags() -> [Arg; 6] {
        let flag = |name: &'static str, value_name: &'static str, help: &'static str| {
            Arg::new(name).long(name).value_name(value_name).help(help).action(ArgAction::Append)
        };
        [
            flag(
                "set",
                "NAME=FILE",
                "Add or replace a tensor with FILE's only one, or its one of that name",
            )
            .value_parser(OsStringValueParser::new().try_map(set)),
            flag("remove", "NAME", "Remove a tensor")
                .value_parser(|name: &str| Ok::<_, String>(Change::Remove(name.to_owned()))),
            flag("rename", "A=B", "Rename a tensor")
                .value_parser(|text: &str| pair(text).map(|(from, to)| Change::Rename(from, to))),
            flag(
                "meta",
                "K=V",
                "Set a key of the metadata; it keeps its type, and a new one is text",
            )
            .value_parser(|text: &str| pair(text).map(|(key, text)| Change::Meta(key, text))),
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
        command.args(Self::flags())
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
        let mut changes: Vec<_> = Self::flags().iter().filter_map(given).flatten().collect();
        changes.sort_by_key(|&(position, _)| position);
        Ok(Self(changes.into_iter().map(|(_, change)| change.clone()).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|changes| *self = changes)
    }
}

fn set(text: OsString) -> Result<Change, &'static str> {
    let (name, file) = text.split_once("=").ok_or("it has no `=`")?;
    Ok(Change::Set(name.to_str().ok_or("the name is not UTF-8")?.to_owned(), file.into()))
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

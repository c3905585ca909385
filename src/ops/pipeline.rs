//! A diffusers pipeline: a folder of models, each in a folder of its own.

use std::path::{self, Path, PathBuf};

use super::convert::{ConvertOptions, with_plan};
use crate::error::{Error, IoContext, Result, bail};
use crate::model::config::ConfigChanges;
use crate::model::locate;
use crate::model::side_files::{SideFiles, Weights};
use crate::storage::{FileSystem, folder_of};
use crate::store::save::folder::FolderUpdate;
use crate::store::save::warn::Warn;
use crate::store::{OpenOptions, Source, Store};

/// One of the models of a diffusers pipeline.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Component {
    /// Its name, such as `unet`.
    pub name: String,
    /// Its folder. For a remote one this is only a name to show; see [`source`](Self::source).
    pub path: PathBuf,
    /// The options that open it: those given, less a [variant](OpenOptions::variant) that it lacks.
    pub options: OpenOptions,
    file_system: FileSystem,
}

impl Component {
    /// Its folder, local or remote, to be opened with its [options](Self::options).
    pub fn source(&self) -> Source<'static> {
        Source::at(&self.file_system, &self.path)
    }
}

/// The components that have weights, if `source` is a folder with a `model_index.json`, and otherwise
/// none. It reads that file and lists the folders.
pub fn components<'s>(
    source: impl Into<Source<'s>>,
    options: &OpenOptions,
) -> Result<Vec<Component>> {
    components_of(&source.into(), options)
}

pub(super) fn components_of(source: &Source<'_>, options: &OpenOptions) -> Result<Vec<Component>> {
    let Some((file_system, path)) = source.location()? else { return Ok(Vec::new()) };
    let component = |(path, has_variant): (PathBuf, bool)| {
        let mut options = options.clone();
        options.variant.take_if(|_| !has_variant);
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Component { name, path, options, file_system: file_system.clone() }
    };
    let found = locate::components(&file_system, &path, options.variant.as_deref())?;
    Ok(found.into_iter().map(component).collect())
}

/// Converts each component to its folder in `target`, once all are known to be convertible.
pub(super) fn convert(
    components: &[Component],
    target: &Path,
    open: impl Fn(Source<'_>, &OpenOptions) -> Result<Store>,
    options: &ConvertOptions,
) -> Result<()> {
    if options.has_patterns() {
        bail!(InvalidInput, "patterns choose among one model's tensors; name a component's folder");
    }
    let target = &path::absolute(target).while_trying("resolve the path")?;
    let mut jobs = Vec::new();
    for component @ Component { name, options: opening, .. } in components {
        let (store, folder) = (open(component.source(), opening)?, target.join(name).join(""));
        let unheard = &mut Warn::Callback(&mut |_| {});
        let bytes = with_plan(&store, &folder, options, unheard, |plan, _| Ok(plan.work_len()))?;
        jobs.push((store, folder, bytes));
    }

    let (root, mut update) = (folder_of(&components[0].path), FolderUpdate::new(target));
    let file_system = &components[0].file_system;
    let own = file_system.is_local().then_some(&**target);
    let skipped: Vec<_> = components.iter().map(|each| &*each.path).chain(own).collect();
    let side = match options.save.weights_only {
        true => SideFiles::default(),
        false => SideFiles::find(file_system, root, &Weights { name: None, bytes: 0 }, &skipped)?,
    };
    update.create_folder(target)?;
    update.copy(root, &side, &ConfigChanges::default(), &mut Warn::Log)?;

    let total = jobs.iter().fold(0, |sum: u64, (.., bytes)| sum.saturating_add(*bytes));
    let mut done = 0;
    let converted =
        jobs.into_iter().enumerate().try_for_each(|(number, (store, folder, bytes))| {
            let options = options.clone().progress(options.save.progress.part_of(done, total));
            done = done.saturating_add(bytes);
            let partly = |error: Error| match number {
                0 => error,
                _ => error.committed_as("the change is committed for the earlier components"),
            };
            with_plan(&store, &folder, &options, &mut Warn::Log, |plan, warn| plan.commit(warn))
                .map_err(partly)
        });
    update.finish(converted)
}

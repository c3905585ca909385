//! Where a write's warnings go.

use crate::error::Quoted;

/// The `log` facade, unless the caller gave a callback. No warning goes to both.
pub(crate) enum Warn<'w> {
    Log,
    Callback(&'w mut dyn FnMut(&str)),
}

impl Warn<'_> {
    /// Something is dropped or changed.
    pub fn loss(&mut self, message: String) {
        self.emit("tensorfile::loss", &message);
    }

    /// A model is replaced or shadowed.
    pub fn replace(&mut self, message: String) {
        self.emit("tensorfile::replace", &message);
    }

    pub fn other(&mut self, message: String) {
        self.emit("tensorfile", &message);
    }

    fn emit(&mut self, target: &str, message: &str) {
        let Self::Callback(callback) = self else { return log::warn!(target: target, "{message}") };
        callback(message);
    }
}

/// The first few names, and how many more there are. `None` if there are none.
pub(crate) fn few<'n>(names: impl IntoIterator<Item = &'n str>) -> Option<String> {
    let mut names = names.into_iter();
    let first: Vec<_> = names.by_ref().take(5).map(|name| Quoted(name).to_string()).collect();
    (!first.is_empty()).then(|| match names.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    })
}

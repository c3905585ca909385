//! What a new file takes over from the one that it replaces: owner, mode, ACL and extended
//! attributes.

use std::fs::{self, File};
use std::path::Path;

/// Gives `new` those of the file at `old`, if there is one, as far as we are allowed to.
pub(super) fn inherit(new: &File, old: &Path) {
    let Some(metadata) = fs::metadata(old).ok().filter(fs::Metadata::is_file) else { return };
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        let _may_be_forbidden = fchown(new, Some(metadata.uid()), Some(metadata.gid()))
            .or_else(|_| fchown(new, None, Some(metadata.gid())));
    }
    // Before the mode, which may forbid setting them.
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    if let Err(cause) = copy_extended(new, old) {
        log::warn!(
            target: "tensorfile::loss",
            "the new {old:?} lacks the old one's ACL or one of its extended attributes: {cause}"
        );
    }
    let _some_file_systems_have_no_modes = new.set_permissions(metadata.permissions());
}

#[cfg(target_os = "linux")]
fn copy_extended(new: &File, old: &Path) -> std::io::Result<()> {
    use rustix::buffer::spare_capacity;
    use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr, listxattr};

    /// The kernel's limit for a value, and for the list of names.
    const MOST_BYTES: usize = 64 << 10;
    const ACL: &[u8] = b"system.posix_acl_access";
    /// These apply only to the old file's contents.
    const NOT_COPIED: [&[u8]; 3] = [b"security.capability", b"security.evm", b"security.ima"];

    let _only_there_if_the_folder_has_a_default = fremovexattr(new, ACL);
    let mut list = Vec::with_capacity(MOST_BYTES);
    let _not_all_file_systems_have_them = listxattr(old, spare_capacity(&mut list));
    let names = list.split(|&byte| byte == 0);
    let mut names: Vec<_> = names.filter(|n| !n.is_empty() && !NOT_COPIED.contains(n)).collect();
    // The ACL sets the mode too.
    names.sort_by_key(|&name| name == ACL);

    let mut outcome = Ok(());
    for name in names {
        let mut value = Vec::with_capacity(MOST_BYTES);
        let copied = getxattr(old, name, spare_capacity(&mut value))
            .and_then(|_| fsetxattr(new, name, &value, XattrFlags::empty()));
        // Others, such as an SELinux label, are the system's to set if it will not let us.
        if name == ACL || name.starts_with(b"user.") {
            outcome = outcome.and(copied);
        }
    }
    Ok(outcome?)
}

#[cfg(target_os = "macos")]
fn copy_extended(new: &File, old: &Path) -> std::io::Result<()> {
    use std::os::fd::AsRawFd;

    let (old, what) = (File::open(old)?, libc::COPYFILE_ACL | libc::COPYFILE_XATTR);
    // SAFETY: both descriptors are open, and the state may be null.
    match unsafe { libc::fcopyfile(old.as_raw_fd(), new.as_raw_fd(), std::ptr::null_mut(), what) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

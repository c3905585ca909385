//! What each file system can be relied on for.

use std::fs::File;

/// How the file system under a file treats locks, blocks and page faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rules {
    /// A mapping keeps its file's lock once the descriptor is closed. On overlayfs it does not: the
    /// lock is on the overlay's file, and the mapping on the one beneath.
    pub mapping_keeps_lock: bool,
    /// A shared lock blocks every write, even through the handle that holds it.
    pub has_mandatory_locks: bool,
    /// A folder's lock binds everyone who can reach the folder, and not just this machine.
    pub folder_lock_binds_all: bool,
    /// Taking a lock drops the file's cached pages.
    pub lock_drops_cache: bool,
    /// Files may share blocks, so overwriting one can need free space.
    pub may_share_blocks: bool,
    /// Any overwrite can take new blocks, and they cannot be reserved beforehand.
    pub copies_on_write: bool,
    /// Each page fault waits for a server, and cannot fill a huge page.
    pub has_slow_faults: bool,
}

impl Rules {
    pub const LOCAL: Self = Self {
        mapping_keeps_lock: cfg!(target_os = "linux"),
        has_mandatory_locks: false,
        folder_lock_binds_all: true,
        lock_drops_cache: false,
        may_share_blocks: false,
        copies_on_write: false,
        has_slow_faults: false,
    };

    /// For a file system that we know nothing about.
    pub const CAREFUL: Self = Self {
        mapping_keeps_lock: false,
        has_mandatory_locks: cfg!(windows),
        folder_lock_binds_all: false,
        may_share_blocks: true,
        ..Self::LOCAL
    };

    /// Asks the system, which on a network mount can mean asking the server.
    pub fn of(file: &File) -> Self {
        #[cfg(all(test, unix))]
        if let Some(imposed) = injection::imposed() {
            return imposed.rules();
        }
        os::rules(file).unwrap_or(Self::CAREFUL)
    }
}

#[cfg(any(target_os = "linux", all(test, unix)))]
impl Rules {
    const REMOTE: Self = Self { has_slow_faults: true, ..Self::CAREFUL };
    const NFS: Self = Self { mapping_keeps_lock: true, lock_drops_cache: true, ..Self::REMOTE };
    const SMB: Self = Self { mapping_keeps_lock: true, has_mandatory_locks: true, ..Self::REMOTE };
}

#[cfg(target_os = "linux")]
mod os {
    use super::{File, Rules};

    const SHARING: Rules = Rules { may_share_blocks: true, ..Rules::LOCAL };
    const COPYING: Rules = Rules { copies_on_write: true, ..SHARING };

    /// By the magic number that `statfs` gives.
    const TABLE: &[(u32, Rules)] = &[
        (0x0000_ef53, Rules::LOCAL), // ext2, ext3, ext4
        (0x0102_1994, Rules::LOCAL), // tmpfs
        (0x8584_58f6, Rules::LOCAL), // ramfs
        (0xf2f5_2010, Rules::LOCAL), // F2FS
        (0x0000_4d44, Rules::LOCAL), // FAT
        (0x2011_bab0, Rules::LOCAL), // exFAT
        (0x7371_7368, Rules::LOCAL), // SquashFS
        (0x5846_5342, SHARING),      // XFS
        (0x9123_683e, COPYING),      // Btrfs
        (0xca45_1a4e, COPYING),      // bcachefs
        (0x2fc1_2fc1, COPYING),      // ZFS
        (0x794c_7630, Rules { mapping_keeps_lock: false, ..SHARING }), // overlayfs
        (0x0000_6969, Rules::NFS),   // NFS
        (0xff53_4d42, Rules::SMB),   // CIFS
        (0xfe53_4d42, Rules::SMB),   // SMB 2 and 3
        (0x6573_5546, Rules::REMOTE), // FUSE, virtiofs
        (0x0102_1997, Rules::REMOTE), // 9P
        (0x00c3_6400, Rules::REMOTE), // Ceph
        (0x0bd0_0bd0, Rules::REMOTE), // Lustre
        (0x4750_4653, Rules::REMOTE), // GPFS
        (0x1983_0326, Rules::REMOTE), // BeeGFS
    ];

    pub fn rules(file: &File) -> Option<Rules> {
        let magic = rustix::fs::fstatfs(file).ok()?.f_type as u32;
        TABLE.iter().find(|&&(known, _)| known == magic).map(|&(_, rules)| rules)
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    pub fn rules(_: &super::File) -> Option<super::Rules> {
        None
    }
}

/// Makes the local disk behave, for one thread of a test, as a network mount would.
#[cfg(all(test, unix))]
pub(crate) mod injection {
    use std::cell::Cell;

    use super::Rules;

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Mount {
        /// An exclusive lock needs a descriptor that is open for writing.
        Nfs,
        /// A shared lock blocks writes, and contention is `EACCES`.
        Smb,
        /// Every lock fails with this OS error.
        FailingLocks(i32),
    }

    impl Mount {
        pub(super) fn rules(self) -> Rules {
            match self {
                Self::Nfs | Self::FailingLocks(_) => Rules::NFS,
                Self::Smb => Rules::SMB,
            }
        }
    }

    thread_local!(static IMPOSED: Cell<Option<Mount>> = const { Cell::new(None) });

    /// Runs `work` as a machine of its own, whose locks on folders bind no other.
    pub fn on<T>(mount: Mount, work: impl FnOnce() -> T) -> T {
        let before = IMPOSED.replace(Some(mount));
        let outcome = work();
        IMPOSED.set(before);
        outcome
    }

    pub fn imposed() -> Option<Mount> {
        IMPOSED.get()
    }
}

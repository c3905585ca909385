//! What a new file keeps of the one that it replaces: its ACL and its extended attributes.

use std::path::Path;
use std::process::Command;

use tensorfile::{Edit, SaveOptions};

use crate::mounts::run;
use crate::{file_names, filled, scratch};

fn set_acl(path: &Path, arguments: &str) {
    run(Command::new("setfacl").args(arguments.split(' ')).arg(path));
}

/// The ACL and the attributes of each file in `folder`.
fn attributes(folder: &Path) -> String {
    let names = file_names(folder);
    let show = |tool, flag| run(Command::new(tool).arg(flag).args(&names).current_dir(folder));
    show("getfacl", "--numeric") + &show("getfattr", "--dump")
}

/// Calls `mark` on each file of a model, and checks that saves and edits keep what it did.
fn check_kept(mark: impl Fn(&Path)) {
    for most in [u64::MAX, 16] {
        let (folder, path) = scratch("model.safetensors");
        let tensors = || ["a", "b"].map(|name| (name, filled(1.0, &[4])));
        let save = || SaveOptions::new().max_shard_size(most).save(&path, tensors()).unwrap();
        save();
        file_names(folder.path()).iter().for_each(|name| mark(&folder.path().join(name)));
        let before = attributes(folder.path());

        save();
        assert_eq!(attributes(folder.path()), before);
        for touched in [&["b"][..], &["a", "b"]] {
            let mut edit = Edit::open(&path).unwrap();
            touched.iter().for_each(|name| edit.set(name, filled(2.0, &[4])));
            edit.commit().unwrap();
            assert_eq!(attributes(folder.path()), before);
        }
    }
}

#[test]
#[ignore = "needs setfacl and setfattr"]
fn replacement_keeps_acls_and_extended_attributes() {
    check_kept(|file| {
        let name = file.file_name().unwrap();
        run(Command::new("setfattr").args(["-n", "user.origin", "-v"]).arg(name).arg(file));
        set_acl(file, "-m user:54321:rw-,group::---");
    });
}

#[test]
#[ignore = "needs setfacl and setfattr"]
fn replacement_does_not_add_the_default_acl_of_the_folder() {
    check_kept(|file| set_acl(file.parent().unwrap(), "-d -m user:54321:rw-"));
}

#[test]
#[ignore = "needs setfacl and setfattr"]
fn a_new_file_gets_the_default_acl_of_the_folder() {
    let (folder, path) = scratch("model.safetensors");
    set_acl(folder.path(), "-d -m user:54321:rw-");
    tensorfile::save(&path, [("a", filled(1.0, &[4]))]).unwrap();
    assert!(attributes(folder.path()).contains("user:54321:rw-\n"));
}

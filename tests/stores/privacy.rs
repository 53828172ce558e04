//! A file store is its user's alone.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, process};

use tenon::ErrorKind;
use tenon::store::{FileStore, Store};

use crate::common::assert_error;
use crate::common::processes::{Job, as_unconnected_rank};
use crate::common::programs::block_on;

/// Where a store in `folder` keeps this user's files. This user must have made `folder`.
pub(crate) fn own_part(folder: &Path) -> PathBuf {
    folder.join(format!("tenon-{}", folder.metadata().unwrap().uid()))
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o777
}

fn open_to_all(path: &Path) {
    fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
}

/// Makes one of this user's files or folders look as if another user had left it for anyone.
fn give_away(path: &Path) {
    open_to_all(path);
    let as_root = if path.metadata().unwrap().uid() == 0 { "env" } else { "sudo" };
    assert!(Command::new(as_root).args(["chown", "54321"]).arg(path).status().unwrap().success());
}

/// Returns the number of files.
fn assert_private(path: &Path) -> usize {
    assert_eq!(mode(path), if path.is_dir() { 0o700 } else { 0o600 }, "{}", path.display());
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| assert_private(&entry.unwrap().path())).sum(),
        Err(_) => 1,
    }
}

#[test]
fn all_that_a_file_store_makes_is_private_whatever_the_umask() {
    if let Some((_, folder)) = as_unconnected_rank() {
        block_on(FileStore::open(folder).unwrap().set("key", b"value")).unwrap();
        process::exit(0);
    }
    for umask in ["000", "777"] {
        let parent = tempfile::tempdir().unwrap();
        let program = |_| {
            let mut shell = Command::new("sh");
            shell.args(["-c", &format!(r#"umask {umask}; exec "$@""#), "sh"]);
            shell.arg(env::current_exe().unwrap());
            shell
        };
        let folder = parent.path().join("not/yet");
        Job::start_with(1, folder.to_str().unwrap(), |_| String::new(), program)
            .expect_success([0]);
        assert_eq!(assert_private(&parent.path().join("not")), 2);
    }
}

#[test]
fn a_shared_folder_keeps_its_mode_and_only_the_users_part_of_it_is_closed() {
    let shared = tempfile::tempdir().unwrap();
    let own = own_part(shared.path());
    fs::create_dir(&own).unwrap();
    open_to_all(shared.path());
    open_to_all(&own);
    block_on(FileStore::open(&shared).unwrap().set("key", b"value")).unwrap();
    assert_eq!((mode(shared.path()), assert_private(&own)), (0o777, 2));
}

#[test]
fn a_link_in_place_of_the_users_part_is_refused() {
    let [shared, elsewhere] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    symlink(&elsewhere, own_part(shared.path())).unwrap();
    assert_error(&FileStore::open(&shared).unwrap_err(), ErrorKind::Config, &["set `store`"]);
}

#[test]
#[ignore = "needs root or sudo"]
fn nothing_that_another_user_made_is_believed() {
    let shared = tempfile::tempdir().unwrap();
    let (store, own) = (FileStore::open(&shared).unwrap(), own_part(shared.path()));
    block_on(store.set("key", b"value")).unwrap();
    for file in fs::read_dir(&own).unwrap() {
        give_away(&file.unwrap().path());
    }
    assert_eq!(block_on(store.get("key")).unwrap(), None);

    give_away(&own);
    for error in [block_on(store.get("key")).unwrap_err(), FileStore::open(&shared).unwrap_err()] {
        assert_error(&error, ErrorKind::Config, &["another user", "54321", "set `store`"]);
    }
}

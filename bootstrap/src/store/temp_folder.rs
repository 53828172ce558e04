//! A private folder that lasts for as long as any process uses it.
//!
//! Every user holds a shared lock on the folder, and only the holder of an exclusive one removes
//! it. So it never vanishes under a rank, and the last to leave cleans up, whichever that is.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use tenon_transport_core::Result;

use super::file::{acquire, unusable};
use super::private::PrivateFolder;
use crate::clock;

/// One process's hold on the folder.
#[derive(Debug)]
pub(crate) struct TempFolder {
    path: PathBuf,
    folder: File,
}

impl TempFolder {
    pub(crate) fn enter(path: &Path, deadline: Instant) -> Result<Self> {
        loop {
            match Self::try_enter(path, deadline) {
                // The last user removed the folder just as this process opened it.
                Err(error) if vanished(&error, path) && clock::now() < deadline => {}
                outcome => return outcome.map_err(|error| unusable(path, &error)),
            }
        }
    }

    fn try_enter(path: &Path, deadline: Instant) -> io::Result<Self> {
        // Anyone can guess the name, and make the folder first.
        let folder = PrivateFolder::create(path)?.open()?.into_file();
        acquire(|| folder.try_lock_shared(), deadline)?;
        if !is_at(&folder, path) {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(Self { path: path.into(), folder })
    }
}

impl Drop for TempFolder {
    fn drop(&mut self) {
        // Release the shared lock first, or two processes that leave together could each see the
        // other's, and neither would remove the folder.
        let last = self.folder.unlock().is_ok() && self.folder.try_lock().is_ok();
        if last && is_at(&self.folder, &self.path) {
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}

fn vanished(error: &io::Error, path: &Path) -> bool {
    error.kind() == io::ErrorKind::NotFound && path.parent().is_some_and(Path::is_dir)
}

fn is_at(folder: &File, path: &Path) -> bool {
    let identity = |found: fs::Metadata| (found.dev(), found.ino());
    let held = folder.metadata().map(identity).ok();
    held.is_some() && held == path.symlink_metadata().map(identity).ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::thread;
    use std::time::Duration;

    use super::*;

    fn enter(path: &Path) -> Result<TempFolder> {
        TempFolder::enter(path, Instant::now() + Duration::from_secs(10))
    }

    #[test]
    fn the_folder_lasts_until_its_last_user_leaves() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("job");
        let visit = || {
            let _held = enter(&path).unwrap();
            fs::write(path.join("key"), "value").unwrap();
        };
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..100).for_each(|_| visit()));
            }
        });
        assert!(!path.exists());
    }

    #[test]
    fn a_link_is_refused_and_left_alone() {
        let parent = tempfile::tempdir().unwrap();
        let link = parent.path().join("link");
        symlink(&parent, &link).unwrap();
        assert!(enter(&link).is_err() && link.exists());
    }
}

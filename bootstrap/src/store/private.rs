//! Folders and files that only this user can reach, whatever the umask.
//!
//! The parent folder may be anyone's, so a path is never trusted twice: each use opens the folder,
//! checks its owner, and names files relative to that descriptor.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags};

const FOLDER_MODE: u32 = 0o700;
const FILE_MODE: u32 = 0o600;

#[derive(Clone, Debug)]
pub(super) struct PrivateFolder {
    path: PathBuf,
    /// This user as the file system knows them. NFS may store root's files as another user's.
    owner: u32,
}

impl PrivateFolder {
    /// Like [`create`](Self::create), and makes any missing parents, which are private too.
    pub(super) fn create_all(path: &Path) -> io::Result<Self> {
        let missing: Vec<_> = path.ancestors().skip(1).take_while(|up| !up.exists()).collect();
        missing.into_iter().rev().try_for_each(make)?;
        Self::create(path)
    }

    /// Makes the folder, or takes over one that this user made before.
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        make(path)?;
        let folder = OpenFolder::at(path)?;
        if folder.owner != rustix::process::geteuid().as_raw() && !folder.owns_new_files() {
            return Err(owned_by_another_user(folder.owner));
        }
        // Kubernetes, for one, opens every folder of a volume to the pod's group when it mounts it.
        let is_private = || Ok::<_, io::Error>(folder.file.metadata()?.mode() & 0o077 == 0);
        if !is_private()? {
            folder.file.set_permissions(Permissions::from_mode(FOLDER_MODE))?;
            if !is_private()? {
                return Err(denied("its file system cannot keep other users out".into()));
            }
        }
        Ok(Self { path: path.into(), owner: folder.owner })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Opening the folder also makes NFS look again for files that it believed missing.
    pub(super) fn open(&self) -> io::Result<OpenFolder> {
        let folder = OpenFolder::at(&self.path)?;
        if folder.owner == self.owner {
            Ok(folder)
        } else {
            Err(owned_by_another_user(folder.owner))
        }
    }
}

pub(super) struct OpenFolder {
    file: File,
    owner: u32,
}

impl OpenFolder {
    fn at(path: &Path) -> io::Result<Self> {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        Ok(Self { owner: file.metadata()?.uid(), file })
    }

    pub(super) fn into_file(self) -> File {
        self.file
    }

    /// `None` also for a file that another user left while the folder was open to them.
    pub(super) fn read(&self, name: &str) -> io::Result<Option<File>> {
        match self.open(name, OFlags::RDONLY) {
            Ok(file) => Ok((file.metadata()?.uid() == self.owner).then_some(file)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Opens a file for writing, and makes it if need be.
    pub(super) fn create(&self, name: &str) -> io::Result<File> {
        let file = self.open(name, OFlags::RDWR | OFlags::CREATE)?;
        if file.metadata()?.mode() & 0o777 != FILE_MODE {
            file.set_permissions(Permissions::from_mode(FILE_MODE))?;
        }
        Ok(file)
    }

    pub(super) fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(rustix::fs::renameat(&self.file, from, &self.file, to)?)
    }

    pub(super) fn remove(&self, name: &str) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.file, name, AtFlags::empty())?)
    }

    fn open(&self, name: &str, flags: OFlags) -> io::Result<File> {
        // Opening a pipe that someone left here would block for ever.
        let flags = flags | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.file, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// Whether a file that this process makes gets the same owner as the folder has.
    fn owns_new_files(&self) -> bool {
        let Ok(nonce) = tenon_transport_core::net::nonce() else { return false };
        let name = format!("probe-{:x}", u128::from_le_bytes(nonce));
        let made = self.open(&name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL);
        let found = made.and_then(|file| file.metadata());
        let _ = self.remove(&name);
        found.is_ok_and(|found| found.uid() == self.owner)
    }
}

/// Makes a folder unless something is there already.
fn make(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(FOLDER_MODE).create(path) {
        // The umask may have taken away even the owner's rights.
        Ok(()) if path.symlink_metadata()?.mode() & FOLDER_MODE != FOLDER_MODE => {
            fs::set_permissions(path, Permissions::from_mode(FOLDER_MODE))
        }
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

fn owned_by_another_user(owner: u32) -> io::Error {
    denied(format!("it belongs to another user, whose id is {owner}"))
}

fn denied(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, why)
}

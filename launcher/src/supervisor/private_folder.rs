//! The folder in `TMPDIR` that only this launcher and its shards use.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};
use tracing::warn;

const PREFIX: &str = "shardline-";
/// Marks a folder as a launcher's. Its owner holds a lock on it, which dies with the owner.
const LOCK_FILE: &str = "launcher.lock";
const PRIVATE: u32 = 0o700;

/// Removed when dropped.
pub struct PrivateFolder {
    path: PathBuf,
    /// On the lock file, and on the folder itself, which systemd-tmpfiles then leaves alone.
    _locks: [File; 2],
}

impl PrivateFolder {
    pub fn create(temporary: &Path) -> io::Result<Self> {
        let private = fs::Permissions::from_mode(PRIVATE);
        let folder = tempfile::Builder::new().prefix(PREFIX).permissions(private).tempdir_in(temporary)?;
        Ok(Self { _locks: lock(folder.path())?, path: folder.keep() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the folder again if it has been removed: under its old name, unless another user has taken that.
    pub fn restore(&mut self, temporary: &Path) -> io::Result<()> {
        if is_private(&self.path) && self.path.join(LOCK_FILE).exists() {
            return Ok(());
        }
        warn!("`{}` has been removed or emptied, and is made again", self.path.display());
        create_missing(temporary)?;
        let _ = DirBuilder::new().mode(PRIVATE).create(&self.path);
        match is_private(&self.path) {
            true => self._locks = lock(&self.path)?,
            false => *self = Self::create(temporary)?,
        }
        Ok(())
    }

    pub fn empty(&self) {
        let inside = fs::read_dir(&self.path).into_iter().flatten().flatten().map(|entry| entry.path());
        for path in inside.filter(|path| !path.ends_with(LOCK_FILE)) {
            let _ = fs::remove_file(path);
        }
    }
}

impl Drop for PrivateFolder {
    fn drop(&mut self) {
        if is_private(&self.path) {
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}

/// Nothing tells who had access to a folder that has been removed, so the new one is private.
pub fn create_missing(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(PRIVATE).create(folder)
}

/// Removes the folders of this user's launchers that were killed outright.
pub fn sweep(temporary: &Path) {
    for entry in fs::read_dir(temporary).into_iter().flatten().flatten() {
        let is_own = entry.file_name().to_string_lossy().starts_with(PREFIX) && is_private(&entry.path());
        if is_own && File::open(entry.path().join(LOCK_FILE)).is_ok_and(|lock| lock.try_lock().is_ok()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// Whether this is a folder of this user's, and no link to one.
fn is_private(path: &Path) -> bool {
    path.symlink_metadata()
        .is_ok_and(|found| found.is_dir() && found.uid() == rustix::process::geteuid().as_raw())
}

fn lock(folder: &Path) -> io::Result<[File; 2]> {
    let itself = File::open(folder)?;
    // Not every file system can lock a folder.
    let _ = itself.try_lock_shared();
    // Locked before it gets its name, or another launcher's sweep could take it for a leftover.
    let lock = tempfile::NamedTempFile::new_in(folder)?;
    lock.as_file().lock()?;
    Ok([lock.persist(folder.join(LOCK_FILE))?, itself])
}

#[test]
fn a_folder_is_made_again_but_never_through_a_link_in_its_place() {
    let root = tempfile::tempdir().unwrap();
    let temporary = &root.path().join("tmp");
    create_missing(temporary).unwrap();
    let mut folder = PrivateFolder::create(temporary).unwrap();
    let first = folder.path().to_owned();
    fs::remove_dir_all(temporary).unwrap();
    folder.restore(temporary).unwrap();
    sweep(temporary);
    assert_eq!((folder.path(), first.metadata().unwrap().mode() & 0o777), (&*first, PRIVATE));

    fs::remove_dir_all(&first).unwrap();
    std::os::unix::fs::symlink(root.path(), &first).unwrap();
    folder.restore(temporary).unwrap();
    assert!(folder.path() != first && is_private(folder.path()) && first.is_symlink());
}

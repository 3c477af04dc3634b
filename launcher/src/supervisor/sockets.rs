//! Where this instance's shards listen and meet.

use crate::{
    failure::{Failure, Name},
    proto::control::Problem,
};
use std::{
    fs::{self, File},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            fs::{FileTypeExt, MetadataExt, PermissionsExt},
            net::{SocketAddr, UnixDatagram, UnixStream},
        },
    },
    path::{Path, PathBuf},
};
use tempfile::TempDir;
use tokio::net::UnixListener;

const FOLDER_PREFIX: &str = "shardline-";
/// Marks a folder as ours. Its owner holds a lock on it, which dies with the owner.
const LOCK_FILE: &str = "launcher.lock";
/// The size of `sockaddr_un.sun_path`, less its final zero.
const LONGEST_PATH: usize = 107;

const OTHER_PATH: &str = "Choose another `--shard-uds-path`";

/// Each has a path on every host that needs it. Where the socket is another host's, the launcher listens there.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Socket {
    /// The gRPC service of the shard with this rank.
    Shard(u32),
    /// torch.distributed's store, which rank 0 serves if there are several hosts.
    Store,
}

/// Removes its files when dropped.
pub struct Sockets {
    folder: TempDir,
    _lock: File,
    _reservation: UnixDatagram,
    /// By rank.
    paths: Vec<PathBuf>,
    store: PathBuf,
}

impl Sockets {
    pub fn claim(prefix: Option<&Path>, shards: u32) -> Result<Self, Problem> {
        let problem = |subject: &Path, what: String, hint: &str| Problem {
            kind: "socket".into(),
            subject: subject.display().to_string(),
            message: format!("`{}` {what}", subject.display()),
            hint: hint.into(),
        };
        let temporary = std::env::temp_dir();
        sweep(&temporary);
        let (folder, lock) = private_folder().map_err(|error| {
            problem(
                &temporary,
                format!("cannot hold a private folder: {error}"),
                "Set `TMPDIR` to a writable folder",
            )
        })?;
        let prefix = prefix.map_or_else(|| folder.path().join("shard"), Path::to_owned);
        let paths: Vec<_> =
            (0..shards).map(|rank| PathBuf::from(format!("{}-{rank}", prefix.display()))).collect();
        for path in &paths {
            check_free(path).map_err(|what| problem(path, what, OTHER_PATH))?;
        }
        let reservation = reserve(&prefix)
            .map_err(|_| problem(&prefix, "is in use by another server".into(), OTHER_PATH))?;
        let store = format!("{}-store", prefix.display()).into();
        Ok(Self { folder, _lock: lock, _reservation: reservation, paths, store })
    }

    pub fn path(&self, rank: u32) -> String {
        self.paths[rank as usize].display().to_string()
    }

    pub fn path_of(&self, socket: Socket) -> PathBuf {
        match socket {
            Socket::Shard(rank) => self.paths[rank as usize].clone(),
            Socket::Store => self.store.clone(),
        }
    }

    /// Replaces the socket of an earlier generation, whose listener may not have closed yet.
    pub fn listen(&self, socket: Socket) -> Result<UnixListener, Failure> {
        let path = self.path_of(socket);
        if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
            let _ = fs::remove_file(&path);
        }
        UnixListener::bind(&path).map_err(|error| {
            Failure::new(
                Name::ShardFailed,
                format!("the socket `{}` cannot be opened: {error}", path.display()),
            )
            .with_hint(OTHER_PATH)
        })
    }

    /// A file of its own for each generation, so that no rank meets a dead one.
    pub fn rendezvous(&self, generation: u32) -> String {
        self.folder.path().join(format!("rendezvous-{generation}")).display().to_string()
    }

    /// Call only while no shard of ours is alive.
    pub fn clear(&self) {
        let inside =
            fs::read_dir(self.folder.path()).into_iter().flatten().flatten().map(|entry| entry.path());
        for path in inside.filter(|path| !path.ends_with(LOCK_FILE)) {
            let _ = fs::remove_file(path);
        }
        // A socket that answers has been taken over by another server.
        for path in self.paths.iter().chain([&self.store]).filter(|path| check_free(path).is_ok()) {
            let _ = fs::remove_file(path);
        }
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        self.clear();
    }
}

/// Holds the prefix while no shard listens on it. An abstract name goes with its process, and is no file.
fn reserve(prefix: &Path) -> io::Result<UnixDatagram> {
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(std::path::absolute(prefix)?);
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("{FOLDER_PREFIX}{hash:x}"))?)
}

fn private_folder() -> io::Result<(TempDir, File)> {
    let private = fs::Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix(FOLDER_PREFIX).permissions(private).tempdir()?;
    // Locked before it gets its name, or another launcher's sweep could take it for a leftover.
    let lock = tempfile::NamedTempFile::new_in(&folder)?;
    lock.as_file().lock()?;
    let lock = lock.persist(folder.path().join(LOCK_FILE))?;
    Ok((folder, lock))
}

/// Removes the folders of this user's launchers that were killed outright.
fn sweep(temporary: &Path) {
    for entry in fs::read_dir(temporary).into_iter().flatten().flatten() {
        let is_ours = entry.file_name().to_string_lossy().starts_with(FOLDER_PREFIX)
            && entry
                .metadata()
                .is_ok_and(|found| found.is_dir() && found.uid() == rustix::process::getuid().as_raw());
        if is_ours && File::open(entry.path().join(LOCK_FILE)).is_ok_and(|lock| lock.try_lock().is_ok()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// A path is free if nothing is there, or a socket that nobody listens on.
fn check_free(path: &Path) -> Result<(), String> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(".".as_ref());
    if path.as_os_str().len() > LONGEST_PATH {
        Err(format!("is too long for a socket, which allows {LONGEST_PATH} bytes"))
    } else if let Err(error) = rustix::fs::access(folder, rustix::fs::Access::WRITE_OK) {
        Err(format!("cannot be created: {error}"))
    } else if path.symlink_metadata().is_ok_and(|found| !found.file_type().is_socket()) {
        Err("exists, and is not a socket".into())
    } else if UnixStream::connect(path).is_ok() {
        Err("is in use by another server".into())
    } else {
        Ok(())
    }
}

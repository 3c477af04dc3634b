//! Where this instance's shards listen and meet.

use super::{
    private_folder::{self, PrivateFolder},
    shortage,
};
use crate::{
    failure::{Failure, Name},
    proto::control::Problem,
};
use std::{
    cell::RefCell,
    fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            fs::FileTypeExt,
            net::{SocketAddr, UnixDatagram, UnixStream},
        },
    },
    path::{Path, PathBuf},
};
use tokio::net::UnixListener;

/// The size of `sockaddr_un.sun_path`, less its final zero.
const LONGEST_PATH: usize = 107;

const OTHER_PATH: &str = "Choose another `--shard-uds-path`";
const OTHER_FOLDER: &str = "Set `TMPDIR` to a writable folder";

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
    /// Where the private folder is made.
    temporary: PathBuf,
    folder: RefCell<PrivateFolder>,
    /// `--shard-uds-path`. Without it, the sockets are in the private folder.
    prefix: Option<PathBuf>,
    shards: u32,
    _reservation: Option<UnixDatagram>,
}

impl Sockets {
    pub fn claim(prefix: Option<&Path>, shards: u32) -> Result<Self, Problem> {
        let problem = |subject: &Path, what: String, hint: &str| Problem {
            kind: "socket".into(),
            subject: subject.display().to_string(),
            message: format!("`{}` {what}", subject.display()),
            hint: hint.into(),
        };
        let temporary = anchored(&std::env::temp_dir());
        private_folder::sweep(&temporary);
        let folder = PrivateFolder::create(&temporary).map_err(|error| {
            problem(&temporary, format!("cannot hold a private folder: {error}"), OTHER_FOLDER)
        })?;
        let mut sockets = Self {
            temporary,
            folder: folder.into(),
            prefix: prefix.map(anchored),
            shards: 0,
            _reservation: None,
        };
        for path in (0..shards).map(|rank| sockets.path_of(Socket::Shard(rank))) {
            check_free(&path).map_err(|what| problem(&path, what, OTHER_PATH))?;
        }
        if let Some(prefix) = &sockets.prefix {
            let taken = |_| problem(prefix, "is in use by another server".into(), OTHER_PATH);
            sockets._reservation = Some(reserve(prefix).map_err(taken)?);
        }
        // Only now may this launcher remove the paths.
        sockets.shards = shards;
        Ok(sockets)
    }

    pub fn path(&self, rank: u32) -> String {
        self.path_of(Socket::Shard(rank)).display().to_string()
    }

    pub fn path_of(&self, socket: Socket) -> PathBuf {
        let prefix = self.prefix.clone().unwrap_or_else(|| self.folder.borrow().path().join("shard"));
        match socket {
            Socket::Shard(rank) => format!("{}-{rank}", prefix.display()).into(),
            Socket::Store => format!("{}-store", prefix.display()).into(),
        }
    }

    /// Clears the last generation's files, and makes again whatever a cleaner of temporary files has removed.
    /// Call only while none of its shards is alive.
    pub fn renew(&self) -> Result<(), Failure> {
        let failure = |folder: &Path, error: io::Error, hint| {
            let cause = format!(
                "the folder for the shards' sockets cannot be made in `{}`: {error}",
                folder.display()
            );
            Failure::new(Name::ShardFailed, &cause).with_hint(shortage::hint(&cause).unwrap_or(hint))
        };
        let restored = self.folder.borrow_mut().restore(&self.temporary);
        restored.map_err(|error| failure(&self.temporary, error, OTHER_FOLDER))?;
        if let Some(folder) = self.prefix.as_deref().and_then(Path::parent) {
            private_folder::create_missing(folder).map_err(|error| failure(folder, error, OTHER_PATH))?;
        }
        self.folder.borrow().empty();
        self.remove_sockets();
        Ok(())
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
        self.folder.borrow().path().join(format!("rendezvous-{generation}")).display().to_string()
    }

    fn remove_sockets(&self) {
        let sockets = (0..self.shards).map(Socket::Shard).chain((self.shards > 0).then_some(Socket::Store));
        // A socket that answers has been taken over by another server.
        for path in sockets.map(|socket| self.path_of(socket)).filter(|path| check_free(path).is_ok()) {
            let _ = fs::remove_file(path);
        }
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        self.remove_sockets();
    }
}

/// A path that stays valid if the working directory is removed, unless that is too long to add a socket's name.
fn anchored(path: &Path) -> PathBuf {
    let is_short = |whole: &PathBuf| whole.as_os_str().len() + "-store".len() <= LONGEST_PATH;
    std::path::absolute(path).ok().filter(is_short).unwrap_or_else(|| path.into())
}

/// Holds the prefix while no shard listens on it. An abstract name goes with its process, and is no file.
fn reserve(prefix: &Path) -> io::Result<UnixDatagram> {
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(std::path::absolute(prefix)?);
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("shardline-{hash:x}"))?)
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

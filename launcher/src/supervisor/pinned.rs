//! Holds the model's files open, so that every generation of shards loads the same weights.
//!
//! Shards open our descriptors through `/proc`, and never the paths. A file that is replaced or deleted, or a
//! symbolic link that is moved, therefore changes nothing. Only a write to the file itself does, and none leaves
//! its ctime as it was. But neither do `touch`, `chmod`, a new hard link or a deletion, so a checksum that was
//! taken at the start then decides.

use super::deadline::{SILENT_WORK, standstill};
use crate::{
    failure::{Failure, Name},
    proto::control::{FileStamp, Findings},
};
use std::{
    collections::HashMap,
    fs::{self, File, Metadata},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt},
    },
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};
use tokio::sync::oneshot;
use tracing::{info, warn};

/// Checksums are taken of as much as the page cache holds, since loading reads that anyway, and of at least this.
const MIN_CHECKSUM_BYTES: u64 = 8 << 30;
const READ_BYTES: usize = 256 << 10;
const STACK_BYTES: usize = 256 << 10;

const TOUCHED: &str = "was written to or touched while it was being loaded";
const HINT: &str = "Start the server again to serve the files as they are now. A file that is replaced by \
    renaming another over it, as `mv` and `rsync` do, does not disturb a running server";

struct Pin {
    path: String,
    file: File,
    /// The latest under which the content is known to be the original.
    stamp: Mutex<FileStamp>,
    checksum: OnceLock<u32>,
}

#[derive(Default)]
pub struct PinnedFiles {
    pins: Arc<Vec<Pin>>,
    /// What jobs open in place of each path.
    pub descriptors: HashMap<String, String>,
}

impl PinnedFiles {
    /// The files must all be on this host, and as the probe saw them.
    pub async fn open(findings: &Findings) -> Result<Self, Failure> {
        let (paths, probed) = (findings.files.clone(), findings.file_stamps.clone());
        let pins = off_thread(move |progress| {
            let open = |path: &String| {
                progress.fetch_add(1, Relaxed);
                Pin::open(path, probed.get(path))
            };
            paths.iter().map(open).collect::<Result<Vec<_>, _>>()
        });
        let pins = Arc::new(pins.await?);
        // This is our id as `/proc` knows it, which in a new PID namespace is not `getpid`'s.
        let own = fs::canonicalize("/proc/self").map_err(|error| unreadable("/proc/self", &error))?;
        let descriptor = |pin: &Pin| format!("{}/fd/{}", own.display(), pin.file.as_raw_fd());
        let descriptors = pins.iter().map(|pin| (pin.path.clone(), descriptor(pin))).collect();

        let (shared, budget) = (pins.clone(), findings.page_cache_bytes.max(MIN_CHECKSUM_BYTES));
        // Without checksums, a touched file counts as changed.
        let _ = thread::Builder::new().stack_size(STACK_BYTES).spawn(move || take_checksums(&shared, budget));
        Ok(Self { pins, descriptors })
    }

    /// Call this before shards load the files. It fails, for good, if one may have other content now.
    pub async fn verify(&self) -> Result<(), Failure> {
        let pins = self.pins.clone();
        off_thread(move |progress| pins.iter().try_for_each(|pin| pin.verify(progress))).await
    }

    /// Call this after. Even if the content is the same now, it may have been another when a shard read it.
    pub async fn confirm_untouched(&self) -> Result<(), Failure> {
        let pins = self.pins.clone();
        off_thread(move |progress| {
            pins.iter().try_for_each(|pin| {
                progress.fetch_add(1, Relaxed);
                match pin.current_stamp()? == pin.known_stamp() {
                    true => Ok(()),
                    false => Err(Failure::new(Name::ShardFailed, format!("`{}` {TOUCHED}", pin.path))),
                }
            })
        })
        .await
    }
}

/// Whether loading again will tell if anything has changed. The failure may be another host's.
pub fn was_touched(failure: &Failure) -> bool {
    failure.cause.ends_with(TOUCHED)
}

impl Pin {
    fn open(path: &str, probed: Option<&FileStamp>) -> Result<Self, Failure> {
        let file = File::open(path).map_err(|error| unreadable(path, &error))?;
        let stamp = stamp_of(&file.metadata().map_err(|error| unreadable(path, &error))?);
        if probed.is_some_and(|probed| *probed != stamp) {
            let cause = format!("`{path}` has changed since it was checked");
            return Err(Failure::new(Name::ShardCannotStart, cause)
                .with_hint("Start the server again once the model's files are complete"));
        }
        Ok(Self { path: path.into(), file, stamp: Mutex::new(stamp), checksum: OnceLock::new() })
    }

    fn known_stamp(&self) -> FileStamp {
        *self.stamp.lock().expect("no holder panics")
    }

    fn current_stamp(&self) -> Result<FileStamp, Failure> {
        self.file.metadata().map(|found| stamp_of(&found)).map_err(|error| unreadable(&self.path, &error))
    }

    fn verify(&self, progress: &AtomicU64) -> Result<(), Failure> {
        progress.fetch_add(1, Relaxed);
        let (then, now, path) = (self.known_stamp(), self.current_stamp()?, &self.path);
        if now != then {
            let doubt = match self.checksum.get() {
                _ if now.bytes != then.bytes => Some("has changed"),
                None => Some("has changed, or was touched before a checksum of it was taken,"),
                Some(original) => {
                    let found = self.read_checksum(progress).map_err(|error| unreadable(path, &error))?;
                    (found != *original).then_some("has changed")
                }
            };
            if let Some(how) = doubt {
                let failure =
                    Failure::new(Name::ShardFailed, format!("`{path}` {how} since the server started"));
                return Err(failure.with_hint(HINT).with(|facts| facts.permanent = true));
            }
            *self.stamp.lock().expect("no holder panics") = now;
        }
        let identity = |found: Metadata| (found.dev(), found.ino());
        if fs::metadata(path).map(identity).ok() != self.file.metadata().map(identity).ok() {
            warn!(
                "`{path}` has been replaced or removed: the shards load it as it was when the server started"
            );
        } else if now != then {
            info!("`{path}` has been touched, and its content is the same");
        }
        Ok(())
    }

    fn read_checksum(&self, progress: &AtomicU64) -> io::Result<u32> {
        let (mut checksum, mut buffer, mut offset) = (crc32fast::Hasher::new(), vec![0; READ_BYTES], 0);
        while let length @ 1.. = self.file.read_at(&mut buffer, offset)? {
            checksum.update(&buffer[..length]);
            offset += length as u64;
            progress.fetch_add(1, Relaxed);
        }
        Ok(checksum.finalize())
    }
}

/// Runs beside the first loading, the smallest file first.
fn take_checksums(pins: &[Pin], mut budget: u64) {
    let mut pins: Vec<_> = pins.iter().map(|pin| (pin, pin.known_stamp())).collect();
    pins.sort_by_key(|(_, stamp)| stamp.bytes);
    for (pin, stamp) in pins {
        let Some(left) = budget.checked_sub(stamp.bytes) else { return };
        budget = left;
        if let Ok(checksum) = pin.read_checksum(&AtomicU64::default())
            && pin.current_stamp().is_ok_and(|now| now == stamp)
        {
            let _ = pin.checksum.set(checksum);
        }
    }
}

fn stamp_of(found: &Metadata) -> FileStamp {
    let nanoseconds = |seconds: i64, rest: i64| seconds.wrapping_mul(1_000_000_000).wrapping_add(rest);
    FileStamp {
        bytes: found.len(),
        modified_ns: nanoseconds(found.mtime(), found.mtime_nsec()),
        changed_ns: nanoseconds(found.ctime(), found.ctime_nsec()),
    }
}

fn unreadable(path: &str, error: &io::Error) -> Failure {
    let cause = format!("`{path}` cannot be read: {error}");
    let hint = super::shortage::hint(&cause).unwrap_or_default();
    Failure::new(Name::ShardCannotStart, cause).with_hint(hint)
}

/// Storage can hang, so the event loop must not touch it. Requests may hold every thread of the blocking pool.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce(&AtomicU64) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let (progress, (sender, outcome)) = (Arc::new(AtomicU64::default()), oneshot::channel());
    let counted = progress.clone();
    thread::Builder::new().stack_size(STACK_BYTES).spawn(move || _ = sender.send(work(&counted))).map_err(
        |error| Failure::new(Name::ShardFailed, format!("no thread can check the model's files: {error}")),
    )?;
    tokio::select! {
        outcome = outcome => outcome.expect("the work does not panic"),
        () = standstill(SILENT_WORK, || progress.load(Relaxed)) => {
            let cause = format!("the model's storage has not answered for {} s", SILENT_WORK.as_secs());
            Err(Failure::new(Name::ShardFailed, cause).with_hint("Check the disk or the mount that holds the model"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{os::unix::fs::PermissionsExt, path::Path, time::SystemTime};

    /// Every version of the file has the same size and mtime, as in a Nix store.
    fn write(path: &Path, content: &str) {
        fs::write(path, content).unwrap();
        File::open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }

    /// Repeats `change` until it shows, since a file system's clock may tick only every few milliseconds.
    async fn apply(files: &PinnedFiles, change: impl Fn()) {
        while files.confirm_untouched().await.is_ok() {
            change();
        }
    }

    async fn pin(path: &Path) -> PinnedFiles {
        write(path, "old");
        let findings = Findings { files: vec![path.display().to_string()], ..Findings::default() };
        let files = PinnedFiles::open(&findings).await.unwrap();
        files.pins[0].checksum.wait();
        files
    }

    #[tokio::test]
    async fn what_leaves_the_content_alone_is_passed_over() {
        let folder = tempfile::tempdir().unwrap();
        let (path, other) = (&folder.path().join("weights"), &folder.path().join("other"));
        let files = pin(path).await;
        let changes: [&dyn Fn(); 4] = [
            &|| File::open(path).unwrap().set_modified(SystemTime::now()).unwrap(),
            &|| fs::set_permissions(path, fs::Permissions::from_mode(0o640)).unwrap(),
            &|| fs::hard_link(path, other).and_then(|()| fs::remove_file(other)).unwrap(),
            &|| write(path, "old"),
        ];
        for change in changes {
            apply(&files, change).await;
            assert!(was_touched(&files.confirm_untouched().await.unwrap_err()));
            files.verify().await.unwrap();
            files.confirm_untouched().await.unwrap();
        }
        write(other, "new");
        fs::rename(other, path).unwrap();
        files.verify().await.unwrap();
        assert_eq!(fs::read_to_string(&files.descriptors[path.to_str().unwrap()]).unwrap(), "old");
    }

    #[tokio::test]
    async fn a_rewrite_that_keeps_size_and_mtime_is_refused_for_good() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let files = pin(file.path()).await;
        apply(&files, || write(file.path(), "new")).await;
        let failure = files.verify().await.unwrap_err();
        assert!(failure.permanent && failure.cause.ends_with("has changed since the server started"));
    }

    #[tokio::test]
    async fn without_a_checksum_a_touched_file_is_not_trusted() {
        let file = tempfile::NamedTempFile::new().unwrap();
        write(file.path(), "old");
        let pins = Arc::new(vec![Pin::open(file.path().to_str().unwrap(), None).unwrap()]);
        let files = PinnedFiles { pins, ..PinnedFiles::default() };
        apply(&files, || write(file.path(), "old")).await;
        assert!(files.verify().await.unwrap_err().cause.contains("before a checksum of it was taken"));
    }

    #[test]
    fn a_file_that_is_not_the_one_that_was_checked_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let probed = stamp_of(&file.as_file().metadata().unwrap());
        write(file.path(), "new");
        let failure = Pin::open(file.path().to_str().unwrap(), Some(&probed)).err().unwrap();
        assert!(failure.cause.ends_with("has changed since it was checked"));
    }
}

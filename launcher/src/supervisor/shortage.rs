//! Recognises a start that failed because the host was short of something, which may soon be free again.
//!
//! It goes by the cause's words. Rust, Python, gloo and another host's launcher all pass on `strerror`'s text, and
//! share nothing else.

use super::blame::OOM_HINT;

const FILES_HINT: &str = "Raise the limit on open files (`ulimit -n`, or `LimitNOFILE` under systemd)";
const DISK_HINT: &str = "Free some space on the disks of `TMPDIR` and `--offload-dir`";
const TASKS_HINT: &str = "Raise the limit on processes and threads (`ulimit -u`, or the cgroup's `pids.max`)";

const SIGNS: [(&str, &str); 7] = [
    ("Too many open files", FILES_HINT),
    ("No space left on device", DISK_HINT),
    ("Disk quota exceeded", DISK_HINT),
    ("Cannot allocate memory", OOM_HINT),
    ("out of memory", OOM_HINT),
    ("Resource temporarily unavailable", TASKS_HINT),
    ("can't start new thread", TASKS_HINT),
];

/// What to do about it, if this cause is a shortage.
pub fn hint(cause: &str) -> Option<&'static str> {
    SIGNS.iter().find(|(sign, _)| cause.contains(sign)).map(|(_, hint)| *hint)
}

#[test]
fn the_systems_own_words_are_recognised() {
    let words = |number| std::io::Error::from_raw_os_error(number).to_string();
    for number in [libc::EMFILE, libc::ENFILE, libc::ENOSPC, libc::EDQUOT, libc::ENOMEM, libc::EAGAIN] {
        assert!(hint(&words(number)).is_some(), "{}", words(number));
    }
    assert_eq!(hint(&words(libc::EACCES)), None);
}

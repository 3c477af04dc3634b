//! Gives freed memory back. glibc would keep each thread's high-water mark, long after the burst that set it.

use std::time::Duration;

const PERIOD: Duration = Duration::from_secs(2);

/// Fixes the sizes from which glibc returns freed memory at once. Left alone, it raises them to tens of megabytes.
pub fn configure() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in
        [(libc::M_MMAP_THRESHOLD, 256 << 10), (libc::M_TRIM_THRESHOLD, 256 << 10), (libc::M_ARENA_MAX, 4)]
    {
        // SAFETY: it only changes the allocator's settings, and no other thread runs yet.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Returns the free pages between those in use.
pub fn trim() {
    // SAFETY: it has no precondition, and releases only pages that are free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Only while idle, since trimming holds the allocator's locks.
pub async fn trim_while(is_idle: impl Fn() -> bool) {
    loop {
        tokio::time::sleep(PERIOD).await;
        if is_idle() {
            trim();
        }
    }
}

/// Lets a test measure work by what it allocates. Unlike its time, that is the same on every run.
#[cfg(test)]
pub mod tally {
    use std::cell::Cell;

    thread_local! {
        static ALLOCATED: Cell<usize> = const { Cell::new(0) };
    }

    /// The global allocator calls this for each allocation.
    pub fn add(bytes: usize) {
        ALLOCATED.set(ALLOCATED.get() + bytes);
    }

    /// The bytes that the work allocates in all.
    pub fn allocated_by(work: impl FnOnce()) -> usize {
        let before = ALLOCATED.get();
        work();
        ALLOCATED.get() - before
    }
}

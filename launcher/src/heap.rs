//! Gives freed memory back. glibc would keep each thread's high-water mark, long after the burst that set it.

use std::time::Duration;

const PERIOD: Duration = Duration::from_secs(2);

/// Only while idle, since trimming holds the allocator's locks.
pub async fn trim_while(is_idle: impl Fn() -> bool) {
    loop {
        tokio::time::sleep(PERIOD).await;
        if is_idle() {
            // SAFETY: it has no precondition, and releases only pages that are free.
            #[cfg(target_env = "gnu")]
            unsafe {
                libc::malloc_trim(0)
            };
        }
    }
}

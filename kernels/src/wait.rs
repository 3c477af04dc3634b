//! How threads and shards wait: briefly awake, then asleep, so that an idle server uses no CPU.

use std::{
    ffi::c_long,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::{Duration, Instant},
};

/// Longer than the gap between two decode steps, so that a busy server's threads stay awake.
const AWAKE: Duration = Duration::from_micros(600);

/// Polls `ready` for a short while, offering the core to others between rounds.
pub fn poll_briefly(ready: impl Fn() -> bool) -> bool {
    let mut started = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if started.get_or_insert_with(Instant::now).elapsed() > AWAKE {
            return false;
        }
        std::thread::yield_now();
    }
}

/// A counter that threads or processes can sleep on. All-zero bytes are a valid one.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Counter {
    value: AtomicU32,
    sleepers: AtomicU32,
}

impl Counter {
    pub fn get(&self) -> u32 {
        self.value.load(SeqCst)
    }

    /// Adds one and returns the new value, waking nobody.
    pub fn advance(&self) -> u32 {
        self.value.fetch_add(1, SeqCst).wrapping_add(1)
    }

    pub fn wake_sleepers(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            self.futex(FUTEX_WAKE, i32::MAX as u32);
        }
    }

    pub fn sleep_until(&self, ready: impl Fn(u32) -> bool) {
        // Announcing before reading means that a waker sees either the sleeper or has been seen.
        self.sleepers.fetch_add(1, SeqCst);
        loop {
            let value = self.get();
            if ready(value) {
                break;
            }
            self.futex(FUTEX_WAIT, value);
        }
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn futex(&self, operation: c_long, value: u32) {
        // SAFETY: the word is a live, aligned `u32`, and a null timeout means none.
        unsafe {
            syscall(SYS_FUTEX, self.value.as_ptr(), operation, c_long::from(value), std::ptr::null::<u8>())
        };
    }
}

const FUTEX_WAIT: c_long = 0;
const FUTEX_WAKE: c_long = 1;
#[cfg(target_arch = "x86_64")]
const SYS_FUTEX: c_long = 202;
#[cfg(any(target_arch = "aarch64", target_arch = "riscv64"))]
const SYS_FUTEX: c_long = 98;

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
}

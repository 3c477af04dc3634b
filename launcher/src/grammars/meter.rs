//! Makes a grammar's process ask the launcher before it uses more memory or processor time.
//!
//! The measure of memory is how far the address space has grown since the fork. Unlike a sum of allocations, that
//! includes the stack and what fragmentation wastes. It is read whenever the allocations since the last reading could
//! have used up the grant.

use super::wire::{Header, Kind, TICK};
use std::{
    alloc::{GlobalAlloc, Layout, System},
    fs::File,
    io,
    os::fd::{BorrowedFd, IntoRawFd, RawFd},
    sync::atomic::{AtomicI32, AtomicUsize, Ordering::Relaxed},
};

/// What a process may use before it has asked.
pub const FIRST_GRANT: usize = 256 << 10;
/// The part of a grant that covers the allocator's own padding, and the stack's growth between two readings.
const MARGIN: usize = 96 << 10;
const STACK_STEP: usize = 32 << 10;
/// What glibc may add to one allocation.
const CHUNK_OVERHEAD: usize = 32;
const UNMETERED: usize = usize::MAX;

// A grammar's process has one thread, so none of these needs more than loads and stores.
/// How much may be allocated before the next reading.
static HEADROOM: AtomicUsize = AtomicUsize::new(UNMETERED);
/// A stack that has grown below this address calls for a reading.
static STACK_FLOOR: AtomicUsize = AtomicUsize::new(0);
static GRANTED: AtomicUsize = AtomicUsize::new(FIRST_GRANT);
static BASELINE: AtomicUsize = AtomicUsize::new(0);
static SOCKET: AtomicI32 = AtomicI32::new(-1);
static STATM: AtomicI32 = AtomicI32::new(-1);

/// The system's allocator. In the launcher, which is not metered, it costs one more load.
struct Metered;

#[global_allocator]
static ALLOCATOR: Metered = Metered;

// SAFETY: every call is passed on to `System` unchanged, and `charge` does not allocate.
unsafe impl GlobalAlloc for Metered {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        charge(layout.size());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        charge(layout.size());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        charge(size);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.realloc(pointer, layout, size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[inline]
fn charge(size: usize) {
    #[cfg(test)]
    crate::heap::tally::add(size);
    let headroom = HEADROOM.load(Relaxed);
    if headroom != UNMETERED {
        let size = size.saturating_add(CHUNK_OVERHEAD);
        if size <= headroom && stack_address() >= STACK_FLOOR.load(Relaxed) {
            HEADROOM.store(headroom - size, Relaxed);
        } else {
            renew_headroom(size);
        }
    }
}

#[cold]
fn renew_headroom(size: usize) {
    let needed = footprint().saturating_add(size).saturating_add(MARGIN);
    // With hardly any headroom, every allocation would cost a reading.
    if needed.saturating_add(MARGIN / 4) > GRANTED.load(Relaxed) {
        let wanted = needed.saturating_add(FIRST_GRANT.max(needed / 16));
        ask(Kind::Grow, wanted);
        GRANTED.store(wanted, Relaxed);
    }
    HEADROOM.store(GRANTED.load(Relaxed) - needed, Relaxed);
    STACK_FLOOR.store(stack_address().saturating_sub(STACK_STEP), Relaxed);
}

fn stack_address() -> usize {
    let local = 0u8;
    std::hint::black_box(&raw const local) as usize
}

fn footprint() -> usize {
    address_space().saturating_sub(BASELINE.load(Relaxed))
}

fn address_space() -> usize {
    let mut text = [0; 24];
    let length = rustix::io::pread(descriptor(&STATM), &mut text, 0).unwrap_or_else(|_| exit());
    let digits = text[..length].iter().take_while(|byte| byte.is_ascii_digit());
    digits.fold(0, |pages, digit| pages * 10 + usize::from(digit - b'0')) * page_bytes()
}

pub fn page_bytes() -> usize {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn descriptor(number: &AtomicI32) -> BorrowedFd<'static> {
    // SAFETY: `start` has set it, and it stays open until the process ends.
    unsafe { BorrowedFd::borrow_raw(number.load(Relaxed)) }
}

/// Neither allocates nor takes a lock. If a tick interrupts it, each of the two reads one byte, and the process goes on
/// only when both have come.
fn ask(kind: Kind, amount: usize) {
    tell(kind, amount);
    if rustix::io::retry_on_intr(|| rustix::io::read(descriptor(&SOCKET), &mut [0])) != Ok(1) {
        exit();
    }
}

pub fn tell(kind: Kind, amount: usize) {
    let header = Header { kind, amount }.encode();
    if rustix::io::retry_on_intr(|| rustix::io::write(descriptor(&SOCKET), &header)) != Ok(header.len()) {
        exit();
    }
}

pub fn exit() -> ! {
    // SAFETY: it has no precondition. A forked process must not run its parent's exit handlers.
    unsafe { libc::_exit(0) }
}

/// From here on this process is metered. The socket must stay open.
pub fn start(socket: RawFd) -> io::Result<()> {
    SOCKET.store(socket, Relaxed);
    STATM.store(File::open("/proc/self/statm")?.into_raw_fd(), Relaxed);
    // SAFETY: the handler makes two system calls, and changes no memory but its own stack.
    unsafe { signal_hook::low_level::register(libc::SIGPROF, || ask(Kind::Tick, 0)) }?;
    BASELINE.store(address_space(), Relaxed);
    HEADROOM.store(0, Relaxed);
    Ok(())
}

/// Gives back what was granted beyond the present use and this reserve.
pub fn shrink(reserve: usize) {
    crate::heap::trim();
    let kept = GRANTED.load(Relaxed).min(footprint() + MARGIN + reserve);
    GRANTED.store(kept, Relaxed);
    HEADROOM.store(0, Relaxed);
    tell(Kind::Shrink, kept);
}

/// Reports the processor time that the work takes.
pub fn timed<T>(work: impl FnOnce() -> T) -> T {
    let set_period = |microseconds: u128| {
        let period = libc::timeval { tv_sec: 0, tv_usec: microseconds as _ };
        let timer = libc::itimerval { it_interval: period, it_value: period };
        // SAFETY: the new value is valid, and the old one is not asked for.
        unsafe { libc::setitimer(libc::ITIMER_PROF, &timer, std::ptr::null_mut()) };
    };
    set_period(TICK.as_micros());
    let outcome = work();
    set_period(0);
    outcome
}

//! The C interface, which `shardline.backends.native.library` loads with ctypes.
//!
//! A function that can fail returns null on success, or else a message that is valid until this
//! thread's next failure. A machine is used by one thread at a time.

use crate::{
    Result,
    array::{Arguments, Array},
    exchange::Exchange,
    limits,
    machine::{Machine, PROGRESS, WAITING},
    program::Program,
    simd::{Isa, Simd, with_simd},
};
use std::{
    cell::RefCell,
    ffi::{CStr, CString, c_char, c_void},
    mem, ptr, slice,
    sync::atomic::Ordering::Relaxed,
    time::Instant,
};

type Error = *const c_char;

fn report(result: Result<()>) -> Error {
    thread_local!(static MESSAGE: RefCell<CString> = RefCell::default());
    let Err(message) = result else { return ptr::null() };
    MESSAGE.with_borrow_mut(|kept| {
        *kept = CString::new(message).unwrap_or_default();
        kept.as_ptr()
    })
}

/// # Safety
/// `isa` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sl_supports(isa: *const c_char) -> bool {
    // SAFETY: promised by the caller.
    Isa::named(&unsafe { CStr::from_ptr(isa) }.to_string_lossy()).is_some()
}

/// # Safety
/// `isa` must be a C string, and `machine` writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sl_machine_new(
    isa: *const c_char,
    threads: usize,
    machine: *mut *mut c_void,
) -> Error {
    // SAFETY: promised by the caller.
    let (isa, machine) = unsafe { (CStr::from_ptr(isa).to_string_lossy(), &mut *machine) };
    report(Machine::new(&isa, threads).map(|new| *machine = Box::into_raw(Box::new(new)).cast()))
}

/// # Safety
/// `machine` must come from `sl_machine_new`, and is gone afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sl_machine_free(machine: *mut c_void) {
    // SAFETY: promised by the caller.
    drop(unsafe { Box::from_raw(machine.cast::<Machine>()) });
}

#[unsafe(no_mangle)]
pub extern "C" fn sl_exchange_bytes(ranks: usize) -> usize {
    Exchange::bytes(ranks)
}

/// Gives the outputs in one panel of a packed dense matrix.
///
/// # Safety
/// `machine` must be live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sl_panel_outputs(machine: *mut c_void) -> usize {
    fn of<S: Simd>(_: S) -> usize {
        S::PANEL
    }
    // SAFETY: promised by the caller.
    let machine = unsafe { &*machine.cast::<Machine>() };
    with_simd!(machine.isa, simd => of(simd))
}

/// Joins the other shards of this host.
///
/// # Safety
/// `machine` must be live, and the rest as [`Exchange::new`] asks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sl_machine_join(
    machine: *mut c_void,
    memory: *mut u8,
    bytes: usize,
    rank: usize,
    ranks: usize,
    crowded: bool,
) -> Error {
    // SAFETY: promised by the caller.
    let (machine, exchange) =
        unsafe { (&mut *machine.cast::<Machine>(), Exchange::new(memory, bytes, rank, ranks, crowded)) };
    report(exchange.map(|exchange| machine.exchange = Some(exchange)))
}

#[unsafe(no_mangle)]
pub extern "C" fn sl_program_new() -> *mut c_void {
    Box::into_raw(Box::<Program>::default()).cast()
}

/// # Safety
/// `program` must come from `sl_program_new`, and is gone afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sl_program_free(program: *mut c_void) {
    // SAFETY: promised by the caller.
    drop(unsafe { Box::from_raw(program.cast::<Program>()) });
}

/// Appends an op, after checking its arguments' types and sizes against each other. The op takes
/// over the ops of `programs`, which are left empty.
///
/// # Safety
/// The handles must be live and distinct, `name` a C string, the lists non-null and as long as stated, and the
/// arrays as [`Arguments::new`] asks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sl_program_push(
    program: *mut c_void,
    machine: *const c_void,
    name: *const c_char,
    counter: usize,
    arrays: *const Array,
    array_count: usize,
    numbers: *const f64,
    number_count: usize,
    programs: *const *mut c_void,
    program_count: usize,
) -> Error {
    // SAFETY: promised by the caller.
    let (program, machine, name, arguments) = unsafe {
        let (arrays, numbers) =
            (slice::from_raw_parts(arrays, array_count), slice::from_raw_parts(numbers, number_count));
        let programs = slice::from_raw_parts(programs, program_count);
        let programs = programs.iter().map(|&inner| mem::take(&mut *inner.cast::<Program>())).collect();
        (
            &mut *program.cast::<Program>(),
            &*machine.cast::<Machine>(),
            CStr::from_ptr(name),
            Arguments::new(arrays, numbers, programs),
        )
    };
    report(program.push(machine.isa, &name.to_string_lossy(), counter, arguments))
}

/// Runs each op on `tokens` rows or on `outputs` rows, as its counter (0 or 1) says.
///
/// # Safety
/// The handles must be live, and the program's arrays too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sl_program_run(
    program: *const c_void,
    machine: *mut c_void,
    tokens: usize,
    outputs: usize,
) -> Error {
    // SAFETY: promised by the caller.
    let (program, machine) = unsafe { (&*program.cast::<Program>(), &mut *machine.cast::<Machine>()) };
    report(program.run(machine, &[tokens, outputs]))
}

/// Works as [`sl_program_run`], and writes each op's time to `seconds`.
///
/// # Safety
/// As there, and `seconds` must have an element for each of the program's ops.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sl_program_time(
    program: *const c_void,
    machine: *mut c_void,
    tokens: usize,
    outputs: usize,
    mut seconds: *mut f64,
) -> Error {
    // SAFETY: promised by the caller.
    let (program, machine) = unsafe { (&*program.cast::<Program>(), &mut *machine.cast::<Machine>()) };
    let mut began = Instant::now();
    report(program.run_and(machine, &[tokens, outputs], || {
        // SAFETY: promised by the caller.
        unsafe { seconds.write(began.elapsed().as_secs_f64()) };
        (seconds, began) = (seconds.wrapping_add(1), Instant::now());
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn sl_progress() -> u64 {
    PROGRESS.load(Relaxed)
}

#[unsafe(no_mangle)]
pub extern "C" fn sl_waiting() -> bool {
    WAITING.load(Relaxed)
}

/// Does nothing but arithmetic for some milliseconds, and returns the number of operations.
///
/// # Safety
/// `machine` must be live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sl_spend_flops(machine: *mut c_void, bytes: bool) -> u64 {
    // SAFETY: promised by the caller.
    let machine = unsafe { &mut *machine.cast::<Machine>() };
    with_simd!(machine.isa, simd => limits::spend_flops(simd, &mut machine.pool, bytes))
}

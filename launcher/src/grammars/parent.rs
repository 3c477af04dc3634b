//! Inside the grammar parent: it sets llguidance up for the vocabulary once, and then forks a process for each request.
//!
//! Its standard input is a socket. After the setup, each order on it is the number of a process. With a descriptor
//! the order is to fork that process, and without one to kill it.

use super::{
    child::{self, Shared, State},
    meter,
    wire::{self, HEADER_BYTES, Header, Kind, Question, Setup, Started},
};
use crate::text::{
    grammar::{Compiler, STACK_BYTES},
    schema::Source,
    specification::{AnswerFormat, Specification, Width},
};
use rustix::{
    net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags},
    process::{self, Pid, Resource, Rlimit, Signal, WaitOptions},
};
use serde_json::json;
use std::{
    collections::HashMap,
    io::{self, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{fd::AsFd, unix::net::UnixStream},
    panic::{AssertUnwindSafe, catch_unwind},
};

/// Returns when the launcher has gone.
pub fn run() -> io::Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    configure();
    let mut orders = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // Another thread has a heap of its own. The holes that the setup leaves are then out of the children's reach,
    // and so all that a child allocates shows in its meter.
    let setup = std::thread::scope(|scope| scope.spawn(|| set_up(&orders)).join());
    let shared = setup.map_err(|_| io::ErrorKind::Other)??;
    crate::heap::trim();
    let started: Started = match &shared {
        Ok(_) => Ok(private_bytes()?),
        Err(cause) => Err(cause.clone()),
    };
    orders.write_all(&wire::frame(Kind::Reply, &wire::json(&started)))?;
    let Ok(shared) = shared else { return Ok(()) };

    // A child is reaped only on an order, so its id cannot have gone to another process.
    let mut children = HashMap::new();
    loop {
        match receive_order(&orders)? {
            (number, Some(socket)) => {
                children.extend(fork(&shared, socket, &orders).map(|pid| (number, pid)))
            }
            (number, None) => {
                if let Some(pid) = children.remove(&number) {
                    process::kill_process(pid, Signal::KILL)?;
                    rustix::io::retry_on_intr(|| process::waitpid(Some(pid), WaitOptions::empty()))?;
                }
            }
        }
    }
}

fn configure() {
    let stack = process::getrlimit(Resource::Stack);
    let current = Some(stack.maximum.unwrap_or(u64::MAX).min(STACK_BYTES as u64));
    let _ = process::setrlimit(Resource::Stack, Rlimit { current, ..stack });
    // A core file would hold users' text.
    let _ = process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    // SAFETY: the name ends with a zero. It would otherwise be `exe`.
    unsafe { libc::prctl(libc::PR_SET_NAME, c"grammars".as_ptr()) };
    // The heap grows in steps that the meter's margin covers, and large allocations go back to the system at once.
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in [(libc::M_TOP_PAD, 32 << 10), (libc::M_MMAP_THRESHOLD, 128 << 10)] {
        // SAFETY: it has no precondition.
        unsafe { libc::mallopt(parameter, bytes) };
    }
}

fn set_up(orders: &UnixStream) -> io::Result<Result<Shared, String>> {
    let Setup { special_ids, end_ids, slices } = serde_json::from_slice(&receive(orders)?)?;
    let spellings = split_spellings(&receive(orders)?);
    let shared = Compiler::new(spellings, &end_ids, slices).map(|compiler| Shared { compiler, special_ids });
    Ok(shared.inspect(warm_up))
}

fn receive(mut orders: &UnixStream) -> io::Result<Vec<u8>> {
    let mut header = [0; HEADER_BYTES];
    orders.read_exact(&mut header)?;
    let mut payload = vec![0; Header::decode(header).ok_or(io::ErrorKind::InvalidData)?.amount];
    orders.read_exact(&mut payload)?;
    Ok(payload)
}

fn split_spellings(mut bytes: &[u8]) -> Vec<Vec<u8>> {
    let mut spellings = Vec::new();
    while let Some((length, rest)) = bytes.split_first_chunk() {
        let (spelling, rest) = rest.split_at(u32::from_le_bytes(*length) as usize);
        spellings.push(spelling.to_vec());
        bytes = rest;
    }
    spellings
}

/// Builds the tables that our libraries make at first use, so that the children share them.
fn warm_up(shared: &Shared) {
    let schema = json!({"properties": {"a": {"pattern": "a+"}, "b": {"format": "date"}}, "required": ["a"]});
    let answer = Some(AnswerFormat::Json(Source::of_value(&schema, true)));
    State::new(shared, Specification { answer, reply: None }).reply(Question::Write(Width::Exact));
}

/// The resident bytes that no file backs.
fn private_bytes() -> io::Result<usize> {
    let statm = std::fs::read_to_string("/proc/self/statm")?;
    let pages = |field| statm.split(' ').nth(field).and_then(|pages| pages.parse().ok()).unwrap_or(0usize);
    Ok(pages(1).saturating_sub(pages(2)) * meter::page_bytes())
}

fn receive_order(orders: &UnixStream) -> io::Result<(u64, Option<UnixStream>)> {
    let (mut number, mut space) = ([0; 8], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let receive =
        || net::recvmsg(orders, &mut [IoSliceMut::new(&mut number)], &mut rights, RecvFlags::WAITALL);
    if rustix::io::retry_on_intr(receive)?.bytes < number.len() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let socket = rights.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((u64::from_le_bytes(number), socket.map(UnixStream::from)))
}

fn fork(shared: &Shared, mut socket: UnixStream, orders: &UnixStream) -> Option<Pid> {
    let parent = process::getpid();
    // SAFETY: this process has one thread, so the child inherits no lock that is held.
    match unsafe { libc::fork() } {
        -1 => {
            let amount = io::Error::last_os_error().raw_os_error().unwrap_or_default() as usize;
            let _ = socket.write_all(&Header { kind: Kind::Unforked, amount }.encode());
            None
        }
        0 => {
            // SAFETY: the child uses neither again, and never returns to drop them. The launcher learns of the
            // parent's death when the last of them closes.
            unsafe {
                libc::close(libc::STDIN_FILENO);
                libc::close(std::os::fd::AsRawFd::as_raw_fd(orders));
            }
            let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
            if process::getppid() == Some(parent) {
                let _ = catch_unwind(AssertUnwindSafe(|| child::serve(shared, &mut socket)));
            }
            // The socket closes only after the memory has gone.
            meter::exit()
        }
        pid => Pid::from_raw(pid),
    }
}

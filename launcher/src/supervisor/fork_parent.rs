//! The Python process that all others are forked from; see `proto/control.proto`.

use super::child::{self, Child, Events};
use crate::{
    failure::{Failure, Name},
    proto::control::{Job, ParentEvent, job},
};
use prost::Message;
use rustix::{
    net::{
        self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
    },
    process::{self, Pid, Signal, WaitOptions},
};
use std::{
    collections::HashMap,
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::process::{CommandExt, ExitStatusExt},
    },
    path::PathBuf,
    process::{Command, ExitStatus},
    sync::Arc,
    time::Duration,
};
use tokio::{
    net::{UnixDatagram, UnixStream, unix::pipe},
    sync::{mpsc, oneshot},
    task::JoinHandle,
};

/// How long killed processes may take to go. Only one that is stuck in a driver takes longer.
pub const REAPING: Duration = Duration::from_secs(10);

/// `SHARDLINE_PYTHON`, or else the interpreter of the environment that we are installed in.
pub fn python(module: &str) -> Command {
    let beside = |name| Some(std::env::current_exe().ok()?.with_file_name(name)).filter(|path| path.exists());
    let chosen = std::env::var_os("SHARDLINE_PYTHON").filter(|path| !path.is_empty()).map(PathBuf::from);
    let mut command =
        Command::new(chosen.or(beside("python")).or(beside("python3")).unwrap_or("python3".into()));
    // -P: a file in the working directory must not stand in for one of our modules.
    command.args(["-P", "-m", module]);
    set_hub_variables(&mut command);
    // A model's own code may run there.
    command.env_remove("API_KEY").env_remove("NGROK_AUTHTOKEN").env_remove(super::TOKEN_VARIABLE);
    command
}

/// An empty variable, as compose files leave them, counts as unset. The hub client would take an empty path
/// for the working directory.
fn set_hub_variables(command: &mut Command) {
    for name in ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "HF_ENDPOINT", "HF_TOKEN_PATH"] {
        if std::env::var_os(name).is_some_and(|value| value.is_empty()) {
            command.env_remove(name);
        }
    }
    // This is TGI's name for the token, and as in TGI it wins.
    if let Some(token) = std::env::var("HF_API_TOKEN").ok().filter(|token| !token.trim().is_empty()) {
        command.env("HF_TOKEN", token);
    }
}

pub fn no_python(command: &Command, error: &io::Error) -> Failure {
    let cause = format!("`{}` cannot be run: {error}", command.get_program().display());
    Failure::new(Name::ShardCannotStart, cause).with_hint(PYTHON_HINT)
}

const PYTHON_HINT: &str = "Set `SHARDLINE_PYTHON` to the Python that Shardline and torch are installed in";

type Forked = (u32, oneshot::Receiver<ExitStatus>);

pub struct ForkParent {
    /// It leads a process group of its own, so a terminal's Ctrl-C reaches only the launcher.
    group: Pid,
    socket: Arc<UnixDatagram>,
    forked: mpsc::UnboundedReceiver<Forked>,
    last_output: JoinHandle<String>,
}

impl ForkParent {
    pub fn spawn() -> Result<Self, Failure> {
        let mut command = python("shardline.process.fork_parent");
        // numpy would start threads that no child inherits; tqdm would draw over our own bars.
        command.env("OPENBLAS_NUM_THREADS", "1").env("HF_HUB_DISABLE_PROGRESS_BARS", "1");
        command.env("PYTHONUNBUFFERED", "1").env("GRPC_ENABLE_FORK_SUPPORT", "0");
        Self::spawn_command(&mut command).map_err(|error| no_python(&command, &error))
    }

    fn spawn_command(command: &mut Command) -> io::Result<Self> {
        // If the parent dies, its children become ours to reap. Sandboxed kernels may not offer this.
        let _ = process::set_child_subreaper(Some(process::getpid()));
        let (ours, theirs) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let (output, writer) = io::pipe()?;
        command.stdin(theirs).stdout(writer.try_clone()?).stderr(writer).process_group(0);
        let launcher = process::getpid();
        let die_with_launcher = move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() == Some(launcher) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
        let spawned = unsafe { command.pre_exec(die_with_launcher) }.spawn()?;

        let ours = std::os::unix::net::UnixDatagram::from(ours);
        ours.set_nonblocking(true)?;
        let socket = Arc::new(UnixDatagram::from_std(ours)?);
        let (sender, forked) = mpsc::unbounded_channel();
        tokio::spawn(listen(socket.clone(), sender));
        let last_output =
            tokio::spawn(child::forward_output(pipe::Receiver::from_owned_fd(output.into())?, None));
        Ok(Self { group: Pid::from_child(&spawned), socket, forked, last_output })
    }

    pub fn is_alive(&self) -> bool {
        !self.forked.is_closed()
    }

    /// Forks a child for this job. Its reports and its exit go to `events`, under its rank.
    pub async fn fork(
        &mut self,
        job: Job,
        inherited: Option<BorrowedFd<'_>>,
        events: Events,
    ) -> Result<Child, Failure> {
        let packet = if matches!(job.job, Some(job::Job::LookUp(_))) { b"-" } else { b"+" };
        match self.request(packet, inherited) {
            Ok((channel, output)) => {
                if let Some((pid, exit)) = self.forked.recv().await {
                    return Ok(Child::watch(pid, job, channel, output, exit, events));
                }
            }
            Err(error)
                if !matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) =>
            {
                return Err(Failure::new(
                    Name::ShardCannotStart,
                    format!("no process can be forked: {error}"),
                ));
            }
            Err(_) => {}
        }
        self.forked.close();
        let last_words = tokio::time::timeout(Duration::from_secs(1), &mut self.last_output).await;
        let last_words = last_words.ok().and_then(Result::ok).filter(|line| !line.is_empty());
        let cause = format!("the fork parent ended: {}", last_words.as_deref().unwrap_or("it was killed"));
        Err(Failure::new(Name::ShardCannotStart, cause).with_hint(PYTHON_HINT))
    }

    fn request(
        &self,
        packet: &[u8],
        inherited: Option<BorrowedFd>,
    ) -> io::Result<(UnixStream, pipe::Receiver)> {
        let (channel, their_channel) = std::os::unix::net::UnixStream::pair()?;
        let (output, their_output) = io::pipe()?;
        let descriptors: Vec<_> =
            [their_channel.as_fd(), their_output.as_fd()].into_iter().chain(inherited).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&descriptors));
        net::sendmsg(&self.socket, &[IoSlice::new(packet)], &mut rights, SendFlags::NOSIGNAL)?;
        channel.set_nonblocking(true)?;
        Ok((UnixStream::from_std(channel)?, pipe::Receiver::from_owned_fd(output.into())?))
    }

    /// Kills the parent and all its children, and waits until they are gone.
    pub async fn stop(self) {
        let group = self.group;
        let _ = process::kill_process_group(group, Signal::KILL);
        let reap = move || {
            while let Ok(_) | Err(rustix::io::Errno::INTR) = process::waitpgid(group, WaitOptions::empty()) {}
        };
        let _ = tokio::time::timeout(REAPING, tokio::task::spawn_blocking(reap)).await;
    }
}

async fn listen(socket: Arc<UnixDatagram>, forked: mpsc::UnboundedSender<Forked>) {
    let mut living = HashMap::new();
    let mut packet = [0; 64];
    while let Ok(length @ 1..) = socket.recv(&mut packet).await
        && let Ok(ParentEvent { pid, wait_status }) = ParentEvent::decode(&packet[..length])
    {
        match wait_status {
            None => {
                let (sender, exit) = oneshot::channel();
                living.insert(pid, sender);
                let _ = forked.send((pid, exit));
            }
            Some(status) => _ = living.remove(&pid).map(|sender| sender.send(ExitStatus::from_raw(status))),
        }
    }
}

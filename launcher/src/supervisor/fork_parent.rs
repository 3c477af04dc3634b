//! The Python process that all others are forked from; see `proto/control.proto`.

use super::{
    blame,
    child::{self, Child, Events},
    deadline::{self, within},
    shortage,
};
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
const REAPING_POLL: Duration = Duration::from_millis(2);
/// Importing torch from a network disk can take minutes. A parent that is still busy after this never ends.
const LONGEST_IMPORT: Duration = Duration::from_secs(30 * 60);

/// vLLM's and llama.cpp's names for `API_KEY`.
pub const KEY_VARIABLES: [&str; 2] = ["VLLM_API_KEY", "LLAMA_API_KEY"];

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
    KEY_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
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
    cannot_run(cause)
}

fn cannot_run(cause: String) -> Failure {
    Failure::new(Name::ShardCannotStart, &cause).with_hint(shortage::hint(&cause).unwrap_or(PYTHON_HINT))
}

const PYTHON_HINT: &str = "Set `SHARDLINE_PYTHON` to the Python that Shardline and torch are installed in";

type Forked = (u32, oneshot::Receiver<ExitStatus>);

pub struct ForkParent {
    /// It leads a process group of its own, so a terminal's Ctrl-C reaches only the launcher.
    group: Pid,
    socket: Arc<UnixDatagram>,
    forked: mpsc::UnboundedReceiver<Forked>,
    last_output: JoinHandle<String>,
    step_timeout: Duration,
    /// Every job gets these; see `pinned.rs`.
    pub pinned_files: HashMap<String, String>,
}

impl ForkParent {
    pub fn spawn(step_timeout: Duration) -> Result<Self, Failure> {
        let mut command = python("shardline.jobs.fork_parent");
        // numpy would start threads that no child inherits; tqdm would draw over our own bars.
        command.env("OPENBLAS_NUM_THREADS", "1").env("HF_HUB_DISABLE_PROGRESS_BARS", "1");
        command.env("PYTHONUNBUFFERED", "1").env("GRPC_ENABLE_FORK_SUPPORT", "0");
        if std::env::current_dir().is_err() {
            // The working directory has been removed, and torch cannot be imported there.
            command.current_dir("/");
        }
        Self::spawn_command(&mut command, step_timeout).map_err(|error| no_python(&command, &error))
    }

    fn spawn_command(command: &mut Command, step_timeout: Duration) -> io::Result<Self> {
        // If the parent dies, the launcher reaps its children. Sandboxed kernels may not offer this.
        let _ = process::set_child_subreaper(Some(process::getpid()));
        let (local, remote) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let (output, writer) = io::pipe()?;
        command.stdin(remote).stdout(writer.try_clone()?).stderr(writer).process_group(0);
        let launcher = process::getpid();
        let die_with_launcher = move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() == Some(launcher) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        };
        let local = std::os::unix::net::UnixDatagram::from(local);
        local.set_nonblocking(true)?;
        let socket = Arc::new(UnixDatagram::from_std(local)?);
        let output = pipe::Receiver::from_owned_fd(output.into())?;
        // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
        let spawned = unsafe { command.pre_exec(die_with_launcher) }.spawn()?;

        let (sender, forked) = mpsc::unbounded_channel();
        tokio::spawn(listen(socket.clone(), sender));
        let last_output = tokio::spawn(child::forward_output(output, None));
        let group = Pid::from_child(&spawned);
        Ok(Self { group, socket, forked, last_output, step_timeout, pinned_files: HashMap::new() })
    }

    /// False if it has ended, or has been stopped by a signal.
    pub fn is_running(&self) -> bool {
        !self.forked.is_closed() && !deadline::is_stopped(self.pid())
    }

    pub fn pid(&self) -> u32 {
        self.group.as_raw_pid() as u32
    }

    /// Forks a child for this job. Its reports and its exit go to `events`, under its rank.
    pub async fn fork(
        &mut self,
        job: job::Job,
        inherited: Option<BorrowedFd<'_>>,
        events: Events,
    ) -> Result<Child, Failure> {
        let packet = match job {
            job::Job::LookUp(_) => b"-",
            job::Job::Quantize(_) => b"=",
            _ => b"+",
        };
        match self.request(packet, inherited) {
            Ok((channel, output)) => {
                if let Some((pid, exit)) = self.next_forked().await? {
                    let job = Job { job: Some(job), pinned_files: self.pinned_files.clone() };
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
        let last_words = within(Duration::from_secs(1), &mut self.last_output).await;
        let last_words = last_words.and_then(Result::ok).filter(|line| !line.is_empty());
        let cause = format!("the fork parent ended: {}", last_words.as_deref().unwrap_or("it was killed"));
        Err(cannot_run(cause))
    }

    /// `None` if the parent has ended. After a failure it counts as ended too, and is replaced.
    async fn next_forked(&mut self) -> Result<Option<Forked>, Failure> {
        let frozen = deadline::frozen(self.pid(), self.step_timeout, deadline::SILENT_WORK);
        let failure = tokio::select! {
            biased;
            forked = within(LONGEST_IMPORT, self.forked.recv()) => match forked {
                Some(forked) => return Ok(forked),
                None => cannot_run(format!("the fork parent has not imported torch after {} s", LONGEST_IMPORT.as_secs())),
            },
            frozen = frozen => blame::frozen("the fork parent", "starting", &frozen),
        };
        self.forked.close();
        Err(failure)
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
        // Polling needs no thread, and requests may hold every thread of the blocking pool.
        let reap = async {
            while let Ok(reaped) = process::waitpgid(group, WaitOptions::NOHANG) {
                if reaped.is_none() {
                    tokio::time::sleep(REAPING_POLL).await;
                }
            }
        };
        within(REAPING, reap).await;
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

//! A child process that answers a line with a line, and is trusted with nothing else.

use std::{
    fs,
    io::{self, ErrorKind, PipeReader, PipeWriter, Write},
    os::{
        fd::{AsFd, AsRawFd},
        unix::process::CommandExt,
    },
    path::PathBuf,
    process::Command,
    time::{Duration, Instant},
};

use rustix::{
    buffer::spare_capacity,
    event::{PollFd, PollFlags, poll},
    io::{Errno, ioctl_fionbio},
};

use super::child::Child;
use crate::{oracle::evidence::Breakdown, support::interrupt};

/// How often a wait looks at signals, at the process and at its memory.
const TICK: Duration = Duration::from_millis(100);
/// Enough for a Python traceback.
const STDERR_TAIL: usize = 4000;
/// A reply may be this much longer than the longest request, which carried the same tensors.
const LINE_SLACK: usize = 64 << 20;

/// Why no line came back. The process is of no more use.
#[derive(Debug)]
pub enum Silence {
    Exited(String),
    TimedOut,
    TooMuchMemory(u64),
    EndlessLine,
    Interrupted,
}

impl Silence {
    /// For a process that had `limit` to reply.
    pub fn breakdown(self, limit: Duration) -> Breakdown {
        match self {
            Self::Exited(how) => Breakdown::Crashed(how),
            Self::TooMuchMemory(bytes) => {
                Breakdown::Crashed(format!("stopped for using {} MiB of memory", bytes >> 20))
            }
            Self::TimedOut | Self::EndlessLine | Self::Interrupted => Breakdown::Hung(limit),
        }
    }
}

/// The standard input, output and error of a process that has yet to start.
pub struct Streams {
    ours: (PipeWriter, PipeReader, PipeReader),
    theirs: (PipeReader, PipeWriter, PipeWriter),
}

impl Streams {
    pub fn new() -> io::Result<Self> {
        let (input, output, errors) = (io::pipe()?, io::pipe()?, io::pipe()?);
        [input.1.as_fd(), output.0.as_fd(), errors.0.as_fd()]
            .iter()
            .try_for_each(|fd| ioctl_fionbio(fd, true))?;
        Ok(Self { ours: (input.1, output.0, errors.0), theirs: (input.0, output.1, errors.1) })
    }

    /// Where a process that is no child of ours can open its ends.
    pub fn paths(&self) -> [PathBuf; 3] {
        let (input, output, errors) = &self.theirs;
        [input.as_raw_fd(), output.as_raw_fd(), errors.as_raw_fd()]
            .map(|fd| format!("/proc/{}/fd/{fd}", std::process::id()).into())
    }

    pub fn to(self, child: Child, memory_limit: u64) -> Process {
        let ((input, output, errors), (unread, stderr, longest_request)) = (self.ours, Default::default());
        Process { child, input, output, errors: Some(errors), unread, stderr, longest_request, memory_limit }
    }
}

pub struct Process {
    pub(super) child: Child,
    input: PipeWriter,
    output: PipeReader,
    errors: Option<PipeReader>,
    unread: Vec<u8>,
    stderr: Vec<u8>,
    longest_request: usize,
    memory_limit: u64,
}

impl Process {
    pub fn spawn(mut command: Command, memory_limit: u64) -> io::Result<Self> {
        let streams = Streams::new()?;
        let (input, output, errors) = &streams.theirs;
        command.stdin(input.try_clone()?).stdout(output.try_clone()?).stderr(errors.try_clone()?);
        // A group of its own lets us end its forks with it, and keeps Ctrl-C from reaching it first.
        Ok(streams.to(Child::Started(command.process_group(0).spawn()?), memory_limit))
    }

    /// Sends `request`, which may be empty, and waits for one line.
    pub fn exchange(&mut self, mut request: &[u8], deadline: Instant) -> Result<Vec<u8>, Silence> {
        self.longest_request = self.longest_request.max(request.len());
        let (mut searched, mut checked) = (0, Instant::now());
        loop {
            if !request.is_empty() {
                match self.input.write(request) {
                    Ok(written) => request = &request[written..],
                    Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                    // It has closed its input, but may have said why.
                    Err(_) => request = &[],
                }
            }
            if let Some(end) = memchr::memchr(b'\n', &self.unread[searched..]).filter(|_| request.is_empty())
            {
                return Ok(self.unread.drain(..=searched + end).as_slice().to_vec());
            }
            searched = if request.is_empty() { self.unread.len() } else { 0 };
            if self.unread.len() > LINE_SLACK + 8 * self.longest_request {
                return Err(Silence::EndlessLine);
            }
            if checked.elapsed() >= TICK {
                self.check_health(deadline)?;
                checked = Instant::now();
            }
            if !self.wait_and_read(!request.is_empty()) {
                return Err(Silence::Exited(self.end()));
            }
        }
    }

    /// Returns false once the output has ended.
    fn wait_and_read(&mut self, writing: bool) -> bool {
        let mut fds = vec![PollFd::new(&self.output, PollFlags::IN)];
        fds.extend(self.errors.iter().map(|errors| PollFd::new(errors, PollFlags::IN)));
        fds.extend(writing.then(|| PollFd::new(&self.input, PollFlags::OUT)));
        // If a signal cuts the wait short, nothing is ready.
        let _ = poll(&mut fds, TICK.try_into().ok().as_ref());
        let ready = |index: usize| !fds[index].revents().is_empty();
        let (output, errors) = (ready(0), self.errors.is_some() && ready(1));
        if errors {
            self.read_stderr();
        }
        !output || read_some(&mut self.output, &mut self.unread)
    }

    fn read_stderr(&mut self) {
        if self.errors.as_mut().is_some_and(|errors| !read_some(errors, &mut self.stderr)) {
            self.errors = None;
        }
        self.stderr.drain(..self.stderr.len().saturating_sub(STDERR_TAIL));
    }

    fn check_health(&mut self, deadline: Instant) -> Result<(), Silence> {
        interrupt::check().map_err(|_| Silence::Interrupted)?;
        // A child of the worker may hold its output open after the worker is gone.
        if !self.child.is_running() {
            let before = self.unread.len();
            read_some(&mut self.output, &mut self.unread);
            return if self.unread.len() > before { Ok(()) } else { Err(Silence::Exited(self.end())) };
        }
        match private_memory(self.child.id()) {
            bytes if bytes > self.memory_limit => Err(Silence::TooMuchMemory(bytes)),
            _ if Instant::now() > deadline => Err(Silence::TimedOut),
            _ => Ok(()),
        }
    }

    /// Ends the process and its forks, and says how it ended.
    fn end(&mut self) -> String {
        // One that has just closed its output gets a moment to exit with a status of its own.
        let grace = Instant::now() + 50 * TICK;
        while self.child.is_running() && Instant::now() < grace {
            std::thread::sleep(Duration::from_millis(2));
        }
        let status = self.child.status();
        self.child.kill();
        status.map_or("it closed its output, and was then stopped".to_owned(), |status| status.to_string())
    }

    /// What it has printed to standard error since this was last called, or the end of that.
    pub fn take_stderr(&mut self) -> String {
        self.read_stderr();
        String::from_utf8_lossy(&std::mem::take(&mut self.stderr)).trim().to_owned()
    }
}

/// Appends what is ready, in one call. Returns false at the end of the stream.
fn read_some(from: impl AsFd, into: &mut Vec<u8>) -> bool {
    into.reserve(1 << 16);
    match rustix::io::read(from, spare_capacity(into)) {
        Ok(count) => count > 0,
        Err(error) => matches!(error, Errno::AGAIN | Errno::INTR),
    }
}

/// The anonymous resident bytes of a process and its descendants.
fn private_memory(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok());
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    kib.unwrap_or(0) * 1024
        + children.split_whitespace().filter_map(|child| child.parse().ok()).map(private_memory).sum::<u64>()
}

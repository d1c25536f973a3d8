//! A process that leads a group of its own, whether we have started it or another process has forked it for us.

use std::{fs, os::unix::process::ExitStatusExt, process::ExitStatus, sync::Arc, thread, time::Duration};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

/// Neither kind is reaped before it is dropped, so its id cannot pass to a stranger before we kill its group.
pub enum Child {
    Started(std::process::Child),
    Forked {
        id: u32,
        parent: u32,
        /// What keeps that alive.
        _keeper: Arc<dyn Send + Sync>,
    },
}

impl Child {
    /// Whether `/proc` knows processes by the ids that we do. In some containers it is the host's.
    pub fn can_follow_forks() -> bool {
        fs::read_link("/proc/self").is_ok_and(|id| id.as_os_str() == &*std::process::id().to_string())
    }

    pub fn id(&self) -> u32 {
        match self {
            Self::Started(child) => child.id(),
            Self::Forked { id, .. } => *id,
        }
    }

    /// Its exit status if it has ended. None at all if it is no longer ours, as when its parent has died.
    fn state(&self) -> Option<Option<ExitStatus>> {
        match self {
            Self::Started(child) => {
                let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
                let ended = waitid(WaitId::Pid(Pid::from_child(child)), options).ok()?;
                let raw = ended.map(|it| it.terminating_signal().or(it.exit_status().map(|code| code << 8)));
                Some(raw.flatten().map(ExitStatus::from_raw))
            }
            Self::Forked { id, parent, .. } => {
                // After the name come the fields from the third on, as proc_pid_stat(5) counts them.
                let stat = fs::read(format!("/proc/{id}/stat")).ok()?;
                let stat = String::from_utf8_lossy(&stat);
                let fields: Vec<_> = stat.rsplit(')').next()?.split_whitespace().collect();
                let number = |nth: usize| fields.get(nth - 3)?.parse::<u32>().ok();
                let status = || ExitStatus::from_raw(number(52).unwrap_or(0).cast_signed());
                (number(4)? == *parent).then(|| (fields[0] == "Z").then(status))
            }
        }
    }

    pub fn is_running(&self) -> bool {
        self.state() == Some(None)
    }

    pub fn status(&self) -> Option<ExitStatus> {
        self.state().flatten()
    }

    /// Ends it and its forks.
    pub fn kill(&self) {
        if let Some(group) = self.state().and(Pid::from_raw(self.id().cast_signed())) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
        match self {
            Self::Started(child) => drop(child.wait()),
            Self::Forked { .. } => {
                while self.is_running() {
                    thread::sleep(Duration::from_millis(1));
                }
            }
        }
    }
}

//! A worker that misbehaves as a process: `offcheck-unruly HABIT FOLDER`.
//!
//! It is a correct offloader, until it is asked to offload to disk. It
//! lists its processes and temporary folders in `FOLDER`, so that a test can see that they are gone.

mod shelf;

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    os::fd::AsFd,
    path::PathBuf,
    process::{self, Command, ExitCode},
    thread,
    time::Duration,
};

use offcheck_protocol::{
    Action, AddressReuse, Backend, BackendError, Declaration, Devices, Fault, Memory, Outcome, Snapshot,
    Tier, serve,
};
use shelf::Shelf;

/// Longer than any deadline, and yet an end for a process that a failed test left behind.
const FOREVER: Duration = Duration::from_secs(600);
/// Above the limit that the tests set, and harmless if nothing enforces that.
const APPETITE: usize = 512 << 20;

#[derive(Clone, Copy, PartialEq, strum::EnumString, strum::Display)]
#[strum(serialize_all = "kebab-case")]
enum Habit {
    Crashes,
    CrashesInFork,
    CrashesLeavingChild,
    Exits,
    ExitsBeforeHello,
    ExitsInSetUp,
    Hangs,
    HangsBeforeHello,
    StallsOnce,
    EatsMemory,
    Prints,
    ForksChildren,
    SendsWrongJson,
    SendsWrongReply,
    SendsNoise,
    SendsEndlessLine,
    SendsEndlessLines,
    Wavers,
    RemembersCases,
}

struct Unruly {
    habit: Habit,
    folder: PathBuf,
    shelf: Shelf,
    /// The stream of replies, which `serve` would keep prints away from.
    wire: File,
    /// Whether this case, and whether an earlier one of this process, offloaded to disk.
    provoked: bool,
    provoked_earlier: bool,
}

impl Unruly {
    /// Appends a line to a list, and returns the number of its lines.
    fn note(&self, list: &str, line: impl std::fmt::Display) -> io::Result<usize> {
        let file = self.folder.join(list);
        writeln!(File::options().create(true).append(true).open(&file)?, "{line}")?;
        Ok(fs::read_to_string(file)?.lines().count())
    }

    fn last_words(&self) {
        eprintln!("last words of {}", self.habit);
    }

    /// The child holds the stream of replies open, and is never waited for.
    fn leave_child(&self) -> io::Result<()> {
        let mut sleep = Command::new("sleep");
        let child = sleep.arg(FOREVER.as_secs().to_string()).stdout(self.wire.try_clone()?).spawn()?;
        self.note("processes", child.id()).map(drop)
    }

    /// Returns whether to go on and offload.
    fn misbehave(&mut self) -> io::Result<bool> {
        let first = !std::mem::replace(&mut self.provoked, true);
        let times = if first { self.note("provocations", self.habit)? } else { 0 };
        self.last_words();
        match self.habit {
            Habit::Crashes | Habit::CrashesInFork => panic!("on purpose"),
            Habit::CrashesLeavingChild => self.leave_child().map(|()| process::exit(1))?,
            Habit::Exits => process::exit(0),
            Habit::Hangs => thread::sleep(FOREVER),
            Habit::StallsOnce if times == 1 => thread::sleep(FOREVER),
            Habit::EatsMemory => {
                let _meal = std::hint::black_box(vec![1u8; APPETITE]);
                thread::sleep(FOREVER);
            }
            Habit::Prints => self
                .wire
                .write_all(b"Loading checkpoint shards: 100%\n\n{'a': 'disk'}\n{\"level\":1,\"msg\":2}\n")?,
            Habit::ForksChildren => self.leave_child()?,
            Habit::SendsWrongJson => self.wire.write_all(b"{\"acted\": 42}\n")?,
            Habit::SendsWrongReply => self.wire.write_all(b"{\"ready\": {}}\n")?,
            Habit::SendsNoise => self.wire.write_all(b"\xff\xfe\0\x01\n").map(|()| thread::sleep(FOREVER))?,
            Habit::SendsEndlessLine => self.send_forever(&[b'x'; 1 << 16])?,
            Habit::SendsEndlessLines => self.send_forever(b"still here\n")?,
            Habit::Wavers => return Ok(times % 2 == 0),
            Habit::RemembersCases => return Ok(!self.provoked_earlier),
            Habit::StallsOnce | Habit::ExitsBeforeHello | Habit::ExitsInSetUp | Habit::HangsBeforeHello => {}
        }
        Ok(true)
    }

    fn send_forever(&mut self, bytes: &[u8]) -> io::Result<()> {
        loop {
            self.wire.write_all(bytes)?;
        }
    }
}

impl Backend for Unruly {
    fn hello(&mut self, _: Devices) -> Result<Declaration, BackendError> {
        self.note("processes", process::id())?;
        self.note("folders", env::temp_dir().display())?;
        fs::write(env::temp_dir().join("litter"), "never cleaned up")?;
        if matches!(self.habit, Habit::ExitsBeforeHello | Habit::HangsBeforeHello) {
            self.last_words();
            if self.habit == Habit::HangsBeforeHello {
                thread::sleep(FOREVER);
            }
            process::exit(0);
        }
        // These habits are about the death of the worker itself.
        let forks = !matches!(
            self.habit,
            Habit::Crashes | Habit::CrashesLeavingChild | Habit::Exits | Habit::EatsMemory
        );
        let mut declaration = Shelf::declaration();
        declaration.forks = forks;
        Ok(declaration)
    }

    fn begin(&mut self, _: AddressReuse) -> Result<(), BackendError> {
        self.note("processes", process::id())?;
        self.provoked_earlier |= std::mem::take(&mut self.provoked);
        if self.habit == Habit::ExitsInSetUp && self.provoked_earlier {
            self.last_words();
            process::exit(0);
        }
        Ok(())
    }

    fn act(&mut self, _: usize, action: &Action, _: Option<Fault>) -> Result<Outcome, BackendError> {
        if !matches!(action, Action::Offload { to: Tier::Disk, .. }) || self.misbehave()? {
            self.shelf.act(action)?;
        }
        Ok(Outcome::default())
    }

    fn look(&mut self, _: bool) -> Result<Vec<Snapshot>, BackendError> {
        Ok(vec![self.shelf.look()])
    }

    fn end(&mut self) -> Result<Option<Memory>, BackendError> {
        Ok(None)
    }
}

fn main() -> Result<ExitCode, BackendError> {
    let [habit, folder] = &env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: offcheck-unruly HABIT FOLDER".into());
    };
    Ok(serve(Unruly {
        habit: habit.parse()?,
        folder: folder.into(),
        shelf: Shelf::default(),
        wire: io::stdout().as_fd().try_clone_to_owned()?.into(),
        provoked: false,
        provoked_earlier: false,
    }))
}

//! The worker loop for Rust backends.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Write},
    os::{fd::AsFd, unix::process::ExitStatusExt},
    process::{ExitCode, ExitStatus},
};

use crate::{BRIEF, Backend, BackendError, PROTOCOL, Reply, Request};

/// A fork's exit status when it was asked to refresh. Libraries are unlikely to exit with these.
const REFRESH: i32 = 75;
/// A fork's exit status when its input has ended.
const HUNG_UP: i32 = 76;

/// Serves `backend` on standard input and output until the input ends. Call it from `main`.
///
/// Whatever else the process prints goes to standard error from here on.
pub fn serve(mut backend: impl Backend) -> ExitCode {
    match Wire::open().and_then(|mut wire| wire.greet(&mut backend)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("offcheck worker: {error}");
            ExitCode::FAILURE
        }
    }
}

struct Wire {
    input: BufReader<File>,
    output: File,
    line: Vec<u8>,
    brief: bool,
    has_options: bool,
    /// The last `looked` of the case.
    looked: Option<Reply>,
}

impl Wire {
    fn new(input: File, output: File) -> Self {
        let (input, brief) = (BufReader::with_capacity(1 << 16, input), std::env::var_os(BRIEF).is_some());
        Self { input, output, line: Vec::new(), brief, has_options: false, looked: None }
    }

    fn open() -> io::Result<Self> {
        let input = io::stdin().as_fd().try_clone_to_owned()?.into();
        let output = io::stdout().as_fd().try_clone_to_owned()?.into();
        // SAFETY: both descriptors are open, and the wire has its own copy of the one replaced.
        if unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self::new(input, output))
    }

    fn receive(&mut self) -> io::Result<Option<Request>> {
        self.line.clear();
        if self.input.read_until(b'\n', &mut self.line)? == 0 {
            return Ok(None);
        }
        Ok(Some(serde_json::from_str(str::from_utf8(&self.line).map_err(io::Error::other)?)?))
    }

    fn send(&mut self, reply: Result<Reply, BackendError>) -> io::Result<()> {
        let reply = reply.unwrap_or_else(|error| Reply::Error { message: error.to_string() });
        let repeats = self.brief && self.looked.as_ref() == Some(&reply);
        self.line.clear();
        serde_json::to_writer(&mut self.line, if repeats { &Reply::Unchanged {} } else { &reply })?;
        self.line.push(b'\n');
        match reply {
            Reply::Looked(_) => self.looked = Some(reply),
            Reply::Ready {} => self.looked = None,
            _ => {}
        }
        self.output.write_all(&self.line)
    }

    fn greet(&mut self, backend: &mut impl Backend) -> io::Result<()> {
        let declaration = match self.receive()? {
            None => return Ok(()),
            Some(Request::Hello { devices, .. }) => backend.hello(devices),
            Some(_) => Err("the first request must be hello".into()),
        };
        let forks = declaration.as_ref().is_ok_and(|declaration| declaration.forks);
        self.has_options = declaration.as_ref().is_ok_and(|declaration| !declaration.options.is_empty());
        self.send(
            declaration
                .map(|declaration| Reply::Hello(crate::Declaration { protocol: PROTOCOL, ..declaration })),
        )?;
        if forks { self.supervise(backend) } else { self.answer(backend).map(drop) }
    }

    /// Serves from one fork after another. offcheck waits for each reply, so no request is ever
    /// left behind in the buffer of a fork that dies.
    fn supervise(&mut self, backend: &mut impl Backend) -> io::Result<()> {
        loop {
            // SAFETY: the backend has declared that it may fork.
            let child = unsafe { libc::fork() };
            if child == 0 {
                let status = self.answer(backend).unwrap_or(HUNG_UP);
                // SAFETY: ends the fork without running the parent's exit handlers twice.
                unsafe { libc::_exit(status) };
            }
            let mut status = 0;
            // SAFETY: `status` outlives the call.
            if child < 0 || unsafe { libc::waitpid(child, &mut status, 0) } < 0 {
                return Err(io::Error::last_os_error());
            }
            let status = ExitStatus::from_raw(status);
            match status.code() {
                Some(HUNG_UP) => return Ok(()),
                Some(REFRESH) => self.send(Ok(Reply::Ready {}))?,
                _ => self.send(Ok(Reply::Died { how: status.to_string() }))?,
            }
        }
    }

    /// Answers requests, and returns the status that says why it stopped.
    fn answer(&mut self, backend: &mut impl Backend) -> io::Result<i32> {
        while let Some(request) = self.receive()? {
            let reply = match request {
                Request::Refresh {} => return Ok(REFRESH),
                Request::Hello { .. } => Err("hello was already said".into()),
                Request::Trace { .. } => Err("a Rust backend does not trace its lines".into()),
                Request::Adapter(_) | Request::Ranks(_) => Err("a Rust backend is no Python adapter".into()),
                Request::Real(_) => Err("a Rust backend takes no real models".into()),
                Request::Begin { reuse } => backend.begin(reuse).map(|()| Reply::Ready {}),
                Request::Act { model, action, fault, options } => {
                    let chosen = if self.has_options { backend.choose(&options) } else { Ok(()) };
                    chosen.and_then(|()| backend.act(model, &action, fault)).map(Reply::Acted)
                }
                Request::Look { values } => backend.look(values).map(Reply::Looked),
                Request::End {} => backend.end().map(|memory| Reply::Ended { memory }),
                Request::Reopen { folder } => Ok(Reply::Reopened(backend.reopen(&folder))),
            };
            self.send(reply)?;
        }
        Ok(HUNG_UP)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;

    use super::*;
    use crate::{
        Action, AddressReuse, Chosen, Declaration, Devices, Fault, Memory, Offered, Operation, Outcome,
        Setting, Snapshot, Unpromised,
    };

    /// Promises nothing under any option.
    struct Tuned(Chosen);

    impl Backend for Tuned {
        fn hello(&mut self, _: Devices) -> Result<Declaration, BackendError> {
            let options = vec![Offered::new(Operation::Remove, "fast", vec![Setting::Flag(true)])];
            Ok(Declaration { options, ..Declaration::default() })
        }

        fn begin(&mut self, _: AddressReuse) -> Result<(), BackendError> {
            Ok(())
        }

        fn choose(&mut self, options: &Chosen) -> Result<(), BackendError> {
            self.0.clone_from(options);
            Ok(())
        }

        fn act(&mut self, _: usize, _: &Action, _: Option<Fault>) -> Result<Outcome, BackendError> {
            let unpromised = self.0.keys().map(|name| Unpromised { reason: name.clone(), clauses: vec![] });
            Ok(Outcome { unpromised: unpromised.collect(), ..Outcome::default() })
        }

        fn look(&mut self, _: bool) -> Result<Vec<Snapshot>, BackendError> {
            Ok(Vec::new())
        }

        fn end(&mut self) -> Result<Option<Memory>, BackendError> {
            Ok(None)
        }
    }

    #[test]
    fn a_backend_gets_the_options_of_each_action_and_no_earlier_ones() {
        let requests = r#"{"hello":{"protocol":1,"devices":"cpu"}}
            {"act":{"model":0,"action":{"op":"remove"},"options":{"fast":true}}}
            {"act":{"model":0,"action":{"op":"remove"}}}"#;
        let ((input, mut asking), (replies, output)) = (io::pipe().unwrap(), io::pipe().unwrap());
        asking.write_all(requests.as_bytes()).unwrap();
        drop(asking);
        let mut wire = Wire::new(OwnedFd::from(input).into(), OwnedFd::from(output).into());
        wire.greet(&mut Tuned(Chosen::new())).unwrap();
        drop(wire);
        let replies = serde_json::Deserializer::from_reader(replies).into_iter().map(Result::unwrap);
        let [Reply::Hello(hello), Reply::Acted(first), Reply::Acted(second)] = &Vec::from_iter(replies)[..]
        else {
            panic!("the replies do not fit the requests")
        };
        assert_eq!([&hello.options[0].name, &first.unpromised[0].reason], ["fast", "fast"]);
        assert_eq!(second.unpromised, []);
    }
}

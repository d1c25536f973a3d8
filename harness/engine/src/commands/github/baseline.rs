//! The commit that the change of a GitHub event started from.

use std::{env, fs, path::Path};

use serde_json::Value;

use crate::{
    support::error::{Error, Result},
    worker::base::git::{ask, git},
};

/// None for a repository's first commit, or an event that is no change, such as a schedule.
pub fn of_event() -> Result<Option<String>> {
    let file = env::var_os("GITHUB_EVENT_PATH").ok_or_else(|| {
        Error::Usage("GITHUB_EVENT_PATH is not set: outside GitHub Actions, use `offcheck run`".into())
    })?;
    let text = fs::read(&file).map_err(Error::io("read", Path::new(&file)))?;
    let event: Value = serde_json::from_slice(&text)
        .map_err(|error| Error::Usage(format!("{}: {error}", Path::new(&file).display())))?;
    Checkout(Path::new(".")).start_of(&event)
}

const ADVICE: &str = "Check out the repository first, with its credentials, or set `baseline`.";

struct Checkout<'a>(&'a Path);

impl Checkout<'_> {
    fn start_of(&self, event: &Value) -> Result<Option<String>> {
        let field = |pointer| event.pointer(pointer).and_then(Value::as_str);
        let (queued_on, before) = (field("/merge_group/base_sha"), field("/before"));
        let target = field("/pull_request/base/ref")
            .or(field("/repository/default_branch").filter(|_| before.is_some()));
        let Some(start) = queued_on.map(str::to_owned).or(target.map(|it| format!("refs/heads/{it}"))) else {
            return Ok(None);
        };
        let head = self.must(&["rev-parse", "HEAD"])?;
        // actions/checkout fetches one commit by default.
        if self.must(&["rev-parse", "--is-shallow-repository"])? == "true" {
            self.must(&["fetch", "--quiet", "--no-tags", "--unshallow", "origin", &head])?;
        }
        let tip = self
            .fetched(&start)?
            .ok_or_else(|| Error::Usage(format!("git cannot fetch {start} from origin. {ADVICE}")))?;
        match self.attempt(&["merge-base", &head, &tip])? {
            Some(base) if base == head => match before.map(|it| self.fetched(it)).transpose()?.flatten() {
                None => self.attempt(&["rev-parse", "--quiet", "--verify", "HEAD^"]),
                before => Ok(before),
            },
            base => Ok(base),
        }
    }

    fn fetched(&self, name: &str) -> Result<Option<String>> {
        let fetch = self.attempt(&["fetch", "--quiet", "--no-tags", "--end-of-options", "origin", name])?;
        let local = name.replace("refs/heads/", "refs/remotes/origin/");
        let name = if fetch.is_some() { "FETCH_HEAD" } else { &local };
        self.attempt(&["rev-parse", "--quiet", "--verify", "--end-of-options", &format!("{name}^{{commit}}")])
    }

    fn attempt(&self, arguments: &[&str]) -> Result<Option<String>> {
        ask(&mut git(self.0, arguments)).map(|answer| answer.ok())
    }

    fn must(&self, arguments: &[&str]) -> Result<String> {
        ask(&mut git(self.0, arguments))?.map_err(|said| Error::Usage(format!("git said: {said}\n{ADVICE}")))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const NOTHING: &str = "0000000000000000000000000000000000000000";

    fn run(folder: &Path, line: &str) -> String {
        let line = format!("-c user.name=test -c user.email=test@example.org {line}");
        Checkout(folder).must(&Vec::from_iter(line.split(' '))).unwrap()
    }

    #[test]
    fn every_event_gets_the_commit_that_its_change_started_from() {
        let origin = tempfile::tempdir().unwrap();
        let git = |line: &str| run(origin.path(), line);
        git("init --initial-branch=main");
        git("config uploadpack.allowAnySHA1InWant true");
        let commit = |name: &str| {
            git(&format!("commit --allow-empty --message={name}"));
            git("rev-parse HEAD")
        };
        // It checks out as actions/checkout does.
        let chosen = |head: &str, event: Value| {
            let job = tempfile::tempdir().unwrap();
            let remote = format!("remote add origin file://{}", origin.path().display());
            for line in ["init", &remote, &format!("fetch --depth=1 origin {head}"), "checkout FETCH_HEAD"] {
                run(job.path(), line);
            }
            let start = Checkout(job.path()).start_of(&event).unwrap();
            start.map_or(String::new(), |id| run(job.path(), &format!("log -1 --format=%s {id}")))
        };
        let push = |before: &str| json!({ "before": before, "repository": { "default_branch": "main" } });
        let root = commit("root");
        assert_eq!(chosen(&root, push(NOTHING)), "", "the first commit");
        let (_, fork) = (commit("second"), commit("fork"));
        assert_eq!(chosen(&fork, push(NOTHING)), "second", "the first push of main");
        assert_eq!(chosen(&fork, push(&root)), "root", "a push of two commits");
        let dropped = commit("dropped");
        git("reset --hard HEAD~1");
        let tip = commit("tip");
        assert_eq!(chosen(&tip, push(&dropped)), "dropped", "a forced push");
        assert_eq!(chosen(&tip, push(&"1".repeat(40))), "fork", "a forced push whose past is gone");
        assert_eq!(chosen(&tip, json!({ "repository": { "default_branch": "main" } })), "", "a schedule");

        git(&format!("checkout -b topic {fork}"));
        let (early, late) = (commit("early"), commit("late"));
        for before in [NOTHING, &early, &dropped] {
            assert_eq!(chosen(&late, push(before)), "fork", "a push to a branch");
        }
        git("checkout -b pull main");
        git("merge --no-ff --message=merged topic");
        let pull = json!({ "before": early, "pull_request": { "base": { "ref": "main" } } });
        assert_eq!(chosen(&git("rev-parse HEAD"), pull), "tip", "a pull request");
        let ahead = commit("ahead");
        assert_eq!(
            chosen(&commit("queued"), json!({ "merge_group": { "base_sha": ahead } })),
            "ahead",
            "a queue"
        );
    }
}

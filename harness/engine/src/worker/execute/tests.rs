//! Backends that do nothing, or give one answer to everything, get no credit for any clause.

use std::collections::BTreeSet;

use offcheck_protocol::Clause::{self, *};
use strum::VariantArray;

use crate::{
    source::Source,
    support::error::Error,
    worker::{Launch, Subject, Worker},
};

/// The clauses that a backend of `lazy.py` exercises, and those that it breaks.
fn search(answers: &str) -> (BTreeSet<Clause>, BTreeSet<Clause>) {
    let folder = tempfile::tempdir().unwrap();
    let adapter = format!("import lazy\nLazy = type('Lazy', (lazy.Base,), lazy.lazy(lazy.{answers}))");
    std::fs::write(folder.path().join("lazy.py"), include_str!("../../../tests/lazy.py")).unwrap();
    std::fs::write(folder.path().join("adapter.py"), adapter).unwrap();
    let subject = Subject::new(folder.path().join("adapter.py").to_str().unwrap());
    let launch: Launch = subject.launch().unwrap();
    let mut worker = Worker::start(&launch, subject.devices, subject.limits()).unwrap();
    let source = Source::new(1, worker.capabilities.clone(), None, Vec::new()).unwrap();
    let (mut exercised, mut broken, mut errors) = (BTreeSet::new(), BTreeSet::new(), 0);
    for index in 0..600 {
        match super::run(&mut worker, &source.case(index).0) {
            Ok(trial) => {
                assert_ne!(trial.moved, Some(true), "{}", source.case(index).0);
                broken.extend(trial.advisories.iter().flat_map(|advisory| advisory.clauses()));
                exercised.extend(trial.exercised);
            }
            // Nothing shows that a module without tensors was not added or unwrapped, until a step names it.
            Err(Error::Backend(_)) => errors += 1,
            Err(error) => panic!("{error}"),
        }
    }
    assert!(errors < 12, "{errors} cases got no verdict");
    (exercised, broken)
}

#[test]
fn deep_a_lazy_backend_holds_only_what_it_happens_to_get_right_and_another_breaks() {
    let right: [(&str, &[Clause]); 3] =
        [("NOTHING", &[]), ("CONSTANT", &[MapCovers]), ("REFUSING", &[ClosedRefused, ClosedUnchanged])];
    let mut broken_by_any = BTreeSet::from([ValidNoCrash, ValidNoHang]);
    for (answers, right) in right {
        let (exercised, broken) = search(answers);
        let held = Clause::VARIANTS.iter().filter(|it| exercised.contains(it) && !broken.contains(it));
        let held: Vec<_> = held.copied().filter(|it| !matches!(it, ValidNoCrash | ValidNoHang)).collect();
        assert_eq!(held, right, "{answers}");
        broken_by_any.extend(broken);
    }
    assert!([MapCovers, ClosedRefused].iter().all(|it| broken_by_any.contains(it)));
}

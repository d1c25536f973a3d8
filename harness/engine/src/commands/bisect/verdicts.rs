//! Finding where, among a library's releases, a case starts and stops failing.

use crate::{case::About, report::Report};

/// What a case says of one release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Good,
    Bad,
    Untestable,
}

/// The verdict of a replay of one case, and the reason for it.
pub fn judge(report: &Report, about: &About) -> (Verdict, String) {
    let Some(replayed) = report.replays.first() else {
        return (Verdict::Untestable, report.errors.join(" "));
    };
    let ours = |clause| about.clause.is_none_or(|wanted| wanted == clause);
    let shown = report
        .findings
        .iter()
        .find(|finding| ours(finding.clause) && (about.error.is_none() || about.error == finding.error));
    match (shown, report.findings.first(), &replayed.skipped) {
        (Some(finding), ..) => (Verdict::Bad, format!("{}: {}", finding.clause, finding.message)),
        (None, _, Some(reason)) => (Verdict::Untestable, reason.clone()),
        // A clause can hold in early steps and break in one that another failure kept from running.
        (None, Some(other), _)
            if other.step < other.steps.len() || !replayed.held.iter().copied().any(ours) =>
        {
            (Verdict::Untestable, format!("it fails in another way: {}: {}", other.clause, other.message))
        }
        _ if replayed.held.iter().copied().any(ours) => (Verdict::Good, String::new()),
        _ => (Verdict::Untestable, "the clause is not claimed or not exercised there".into()),
    }
}

/// The release to try next, given the verdicts so far in order of release.
///
/// A bug may come and go, so good ends prove nothing: gaps are halved until a bad release shows.
/// After that, only gaps in which the verdict changes are.
pub fn next(verdicts: &[Option<Verdict>]) -> Option<usize> {
    let ends = [verdicts.len().checked_sub(1)?, 0];
    if let Some(end) = ends.into_iter().find(|end| verdicts[*end].is_none()) {
        return Some(end);
    }
    let tried: Vec<_> = (0..verdicts.len()).filter(|index| verdicts[*index].is_some()).collect();
    let testable = |verdict: &&Verdict| **verdict != Verdict::Untestable;
    let worth_halving = |gap: &&[usize]| {
        let before = verdicts[..=gap[0]].iter().flatten().rfind(testable);
        let after = verdicts[gap[1]..].iter().flatten().find(testable);
        match (before, after) {
            (None, None) => true,
            (Some(before), Some(after)) => before != after || !verdicts.contains(&Some(Verdict::Bad)),
            // Between two untestable releases at either end, the rest are taken to be untestable too.
            _ => verdicts[gap[0]] != verdicts[gap[1]],
        }
    };
    let open = tried.windows(2).filter(|gap| gap[1] - gap[0] > 1).filter(worth_halving);
    open.max_by_key(|gap| gap[1] - gap[0]).map(|gap| gap[0].midpoint(gap[1]))
}

/// What the verdicts come to, a sentence to a line. Nothing if no release could be tested.
pub fn conclusions(releases: &[String], verdicts: &[Option<Verdict>]) -> Vec<String> {
    let tested: Vec<_> = (0..verdicts.len())
        .filter(|index| matches!(verdicts[*index], Some(Verdict::Good | Verdict::Bad)))
        .collect();
    let (Some(&oldest), Some(&newest)) = (tested.first(), tested.last()) else { return Vec::new() };
    let bad = |index: usize| verdicts[index] == Some(Verdict::Bad);
    let change = |pair: &[usize]| {
        let (verb, was) = if bad(pair[1]) { ("Broken", "good") } else { ("Fixed", "bad") };
        let (before, after, between) =
            (&releases[pair[0]], &releases[pair[1]], &releases[pair[0] + 1..pair[1]]);
        let doubt = if between.is_empty() {
            String::new()
        } else {
            format!(", or in the untestable {}", between.join(", "))
        };
        format!("{verb} in {after}{doubt}. The last {was} release is {before}.")
    };
    let mut lines = Vec::new();
    lines.extend(
        bad(oldest).then(|| format!("Already broken in {}, the oldest testable release.", releases[oldest])),
    );
    lines.extend(tested.windows(2).filter(|pair| bad(pair[0]) != bad(pair[1])).map(change));
    lines.extend(
        bad(newest).then(|| format!("Still broken in {}, the newest testable release.", releases[newest])),
    );
    if lines.is_empty() {
        lines.push(format!(
            "It fails on no testable release from {} to {}.",
            releases[oldest], releases[newest]
        ));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Bisects a history of `g`ood, `b`ad and `u`ntestable releases, which are named by index.
    fn bisect(history: &str) -> (String, usize) {
        let mut verdicts = vec![None; history.len()];
        while let Some(index) = next(&verdicts) {
            assert_eq!(verdicts[index], None);
            verdicts[index] = Some(match history.as_bytes()[index] {
                b'g' => Verdict::Good,
                b'b' => Verdict::Bad,
                _ => Verdict::Untestable,
            });
        }
        let releases: Vec<_> = (0..history.len()).map(|index| index.to_string()).collect();
        (conclusions(&releases, &verdicts).join(" "), verdicts.iter().flatten().count())
    }

    #[test]
    fn a_bug_that_came_and_went_is_found_wherever_it_lies() {
        for start in 1..19 {
            for end in start + 1..20 {
                let history = "g".repeat(start) + &"b".repeat(end - start) + &"g".repeat(20 - end);
                let (said, _) = bisect(&history);
                assert!(said.starts_with(&format!("Broken in {start}.")), "{history}: {said}");
                assert!(said.contains(&format!("Fixed in {end}.")), "{history}: {said}");
            }
        }
    }

    #[test]
    fn a_long_history_takes_few_tries() {
        let (said, tries) = bisect(&("u".repeat(20) + &"b".repeat(50) + &"g".repeat(30)));
        let expected =
            "Already broken in 20, the oldest testable release. Fixed in 70. The last bad release is 69.";
        assert_eq!(said, expected);
        assert!(tries <= 16, "{tries}");
    }

    #[test]
    fn an_untestable_release_is_neither_good_nor_bad() {
        assert!(
            bisect("gguuubb")
                .0
                .starts_with("Broken in 5, or in the untestable 2, 3, 4. The last good release is 1.")
        );
        assert!(bisect("guuguuuub").0.contains("The last good release is 3."));
        assert_eq!(bisect("uggu").0, "It fails on no testable release from 1 to 2.");
        assert_eq!(bisect("uuuu"), (String::new(), 4));
    }
}

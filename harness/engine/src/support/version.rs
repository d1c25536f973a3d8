//! Python versions, as far as ranges of releases need them.

use std::cmp::Ordering;

/// Orders by the release numbers, then puts a pre-release such as `0.10.2a1` before its release.
pub fn compare(a: &str, b: &str) -> Ordering {
    let ((a, a_suffix), (b, b_suffix)) = (parts(a), parts(b));
    let is_final = |suffix: &str| suffix.is_empty() || suffix.starts_with('+') || suffix.starts_with("post");
    a.cmp(&b).then(match (is_final(a_suffix), is_final(b_suffix)) {
        (false, false) => (a_suffix.len(), a_suffix).cmp(&(b_suffix.len(), b_suffix)),
        (a, b) => a.cmp(&b),
    })
}

fn parts(version: &str) -> (Vec<u64>, &str) {
    let (numbers, suffix) =
        version.split_at(version.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(version.len()));
    let mut numbers: Vec<u64> = numbers.split('.').filter_map(|number| number.parse().ok()).collect();
    while numbers.pop_if(|last| *last == 0).is_some() {}
    (numbers, suffix)
}

/// Whether a version is in a range such as `>=1.15, <1.17` or `*`.
pub fn in_range(version: &str, range: &str) -> Result<bool, String> {
    type Test = fn(Ordering) -> bool;
    const TESTS: [(&str, Test); 6] = [
        (">=", Ordering::is_ge),
        ("<=", Ordering::is_le),
        ("==", Ordering::is_eq),
        ("!=", Ordering::is_ne),
        (">", Ordering::is_gt),
        ("<", Ordering::is_lt),
    ];
    range.split(',').map(str::trim).filter(|bound| *bound != "*").try_fold(true, |inside, bound| {
        let parsed = TESTS.iter().find_map(|(sign, test)| Some((test, bound.strip_prefix(sign)?.trim())));
        match parsed.filter(|(_, limit)| {
            limit.starts_with(|c: char| c.is_ascii_digit()) && !limit.contains([' ', '*'])
        }) {
            Some((test, limit)) => Ok(inside && test(compare(version, limit))),
            None => Err(format!(
                "`{range}` is not a range of versions: write one such as \">=1.15, <1.17\" or \"*\""
            )),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_sort_by_number_and_after_their_pre_releases() {
        let ordered = [
            "0.9.0",
            "0.10.2a20250613",
            "0.10.2a20250616",
            "0.10.2",
            "0.14.0",
            "0.14.0.1",
            "1.17.0.dev0",
            "1.17",
        ];
        assert!(ordered.windows(2).all(|pair| compare(pair[0], pair[1]).is_lt()));
        assert!(compare("2.15.0+cpu", "2.15").is_eq());
    }

    #[test]
    fn a_range_is_all_of_its_bounds() {
        let inside = |version| in_range(version, ">=1.15, <1.17").unwrap();
        assert_eq!(["1.14.9", "1.15.0", "1.16.2", "1.17.0"].map(inside), [false, true, true, false]);
        assert_eq!(in_range("3", "*"), Ok(true));
        for wrong in ["1.15", "", "~=1.2", ">=1 <2", "==1.*"] {
            assert!(in_range("1", wrong).is_err(), "{wrong}");
        }
    }
}

//! Python versions and their ranges, as PEP 440 defines them.

use pep440_rs::{Operator, Version, VersionSpecifier};

/// The place of any version among the releases. A local build or a post-release counts as its release,
/// and a suffix that PEP 440 does not know as a step on the way to it.
pub fn rank(text: &str) -> Version {
    let numbers = text.split(|c: char| !c.is_ascii_digit() && c != '.').next().unwrap_or_default();
    let odd = || Version::new(numbers.split('.').map(|number| number.parse().unwrap_or(0))).with_dev(Some(0));
    let public = text.split('+').next().unwrap_or_default();
    public.parse().unwrap_or_else(|_| odd()).with_post(None)
}

/// Whether it is fit to name a release to pip, and a folder.
pub fn is_plain(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '.')
}

/// The first release of a range, if it names one.
pub fn lowest(range: &str) -> Option<&str> {
    let bounds = range.split(',').map(str::trim);
    let mut starts =
        bounds.filter_map(|bound| [">=", "==", "~="].iter().find_map(|sign| bound.strip_prefix(sign)));
    starts.next().map(str::trim).filter(|version| is_plain(version))
}

/// Whether a version is in a range such as `>=1.15, <1.17` or `*`. Beyond PEP 440, `<1.17` takes in
/// `1.17.0.dev0`, which may well lack the fix that 1.17 has.
pub fn in_range(version: &str, range: &str) -> Result<bool, String> {
    let wrong =
        |_| format!("`{range}` is not a range of versions: write one such as \">=1.15, <1.17\" or \"*\"");
    let version = rank(version);
    range.split(',').map(str::trim).filter(|bound| *bound != "*").try_fold(true, |inside, bound| {
        let (sign, limit) = bound.split_at(bound.find(|c: char| c.is_ascii_digit()).unwrap_or(0));
        let text =
            if limit.contains([' ', '*']) { bound.to_owned() } else { format!("{sign}{}", rank(limit)) };
        let bound: VersionSpecifier = text.parse().map_err(wrong)?;
        let below = *bound.operator() == Operator::LessThan && version < *bound.version();
        Ok(inside && (below || bound.contains(&version)))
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
            "1.17.0rc1",
            "1.17",
        ];
        assert!(ordered.windows(2).all(|pair| rank(pair[0]) < rank(pair[1])));
        assert_eq!(rank("2.15.0+cpu"), rank("2.15"));
    }

    #[test]
    fn a_range_is_all_of_its_bounds() {
        let inside = |version| in_range(version, ">=1.15, <1.17").unwrap();
        assert_eq!(["1.14.9", "1.15.0", "1.16.2", "1.17.0"].map(inside), [false, true, true, false]);
        assert_eq!(in_range("3", "*"), Ok(true));
        for wrong in ["1.15", "", ">=", ">=new", "=>1", ">=1 <2", ">=1.*", ">=1,"] {
            assert!(in_range("1", wrong).unwrap_err().contains("is not a range of versions"), "{wrong}");
        }
    }

    #[rstest::rstest]
    #[case("1.17.0.dev0", "<1.17", ">=1.17")]
    #[case("1.17.0rc1", ">1.16", "==1.17")]
    #[case("2.15.0+cpu", "==2.15", ">2.15")]
    #[case("2.15.0+cpu", ">=2.15.0+cpu", "<2.15.0+cpu")]
    #[case("1.0.post1", "<= 1.0", "!=1.0")]
    #[case("1.2.3-custom", ">=1.2.3-custom, <1.2.3", "<=1.2.2")]
    #[case("unknown", "*", ">=0.1")]
    #[case("1.4.2", "~=1.2", "~=1.2.0")]
    #[case("1.4.2", "==1.*", "!=1.4.*")]
    fn any_version_has_its_place(#[case] version: &str, #[case] inside: &str, #[case] outside: &str) {
        assert_eq!([inside, outside].map(|range| in_range(version, range)), [Ok(true), Ok(false)]);
    }
}

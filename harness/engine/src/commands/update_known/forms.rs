//! Editing an entry whose bug shows in several forms.

use toml_edit::{Item, Table};

use crate::findings::known::form_name;

const KEYS: [&str; 5] = ["clauses", "errors", "needs", "site", "witness"];

/// The forms of an entry's `also`.
pub fn others(entry: &mut Table) -> impl Iterator<Item = &mut Table> {
    entry.get_mut("also").and_then(Item::as_array_of_tables_mut).into_iter().flat_map(|also| also.iter_mut())
}

/// Takes out the forms that have these names. Returns whether any form is left.
pub fn drop_stale(entry: &mut Table, stale: &[String]) -> bool {
    let id = super::text_of(entry, "id").to_owned();
    let is_stale = |form| stale.contains(&form_name(&id, form));
    let Some(mut also) = entry.remove("also").and_then(|also| also.into_array_of_tables().ok()) else {
        return !is_stale(0);
    };
    let mut forms = 1..;
    also.retain(|_| !forms.next().is_some_and(is_stale));
    if is_stale(0) {
        let Some(next) = also.get(0).cloned() else { return false };
        also.remove(0);
        entry.retain(|key, _| !KEYS.contains(&key));
        entry.extend(next);
    }
    if !also.is_empty() {
        entry["also"] = Item::ArrayOfTables(also);
    }
    true
}

#[cfg(test)]
mod tests {
    use toml_edit::DocumentMut;

    #[test]
    fn an_entry_loses_its_stale_forms_and_goes_with_the_last() {
        let left = |stale: &[&str]| {
            let text =
                "id = 'a'\nsite = 's'\nwitness = '0'\n[[also]]\nwitness = '1'\n[[also]]\nwitness = '2'";
            let mut entry: DocumentMut = text.parse().unwrap();
            let stale = Vec::from_iter(stale.iter().map(ToString::to_string));
            super::drop_stale(&mut entry, &stale).then(|| entry.to_string().replace(['\n', ' '], ""))
        };
        assert_eq!(left(&["a, also 1"]).unwrap(), "id='a'site='s'witness='0'[[also]]witness='2'");
        assert_eq!(left(&["a", "a, also 2"]).unwrap(), "id='a'witness='1'");
        assert_eq!(left(&["a", "a, also 1", "a, also 2"]), None);
    }
}

//! docs/reference/corpus-cases.md, from the `[about]` table of each case in the corpora.

use offcheck::Case;
use walkdir::WalkDir;

use crate::{in_checkout, notice, pages::sections};

pub fn page() -> String {
    let files = WalkDir::new(in_checkout("corpora")).sort_by_file_name().into_iter();
    let files = files.map(|entry| entry.unwrap().into_path());
    let rows = files.filter(|file| file.extension().is_some_and(|it| it == "toml")).map(|file| {
        let about = Case::read(&file).unwrap().about;
        let [folder, name] = [file.parent().unwrap().file_name(), file.file_stem()].map(Option::unwrap);
        let (folder, name) = (folder.display(), name.display());
        let clause = about.clause.map_or(String::new(), |clause| format!("`{clause}`"));
        let [title, bad, good] = [about.title, about.bad, about.good].map(Option::unwrap_or_default);
        let link = format!("[{name}](../../corpora/{folder}/{name}.toml)");
        (folder.to_string(), format!("| {link} | {title} | {clause} | {bad} | {good} |\n"))
    });
    format!(
        r#"<!-- {} -->
# Corpus cases

These are the cases of the [corpora](corpora.md). Each breaks its clause on the bad release. Its bug is fixed in the good
release, and live if there is none.
{}"#,
        notice("corpora/"),
        sections("\n| Case | Bug | Clause | Bad | Good |\n|---|---|---|---|---|\n", rows)
    )
}

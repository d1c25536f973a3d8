//! The templates beside this file, and the filters that they use.

use std::sync::LazyLock;

use minijinja::{Environment, Error, Value, syntax::SyntaxConfig};

use crate::report::{markdown, models, phrases};

/// The endings of these names are what switches escaping on.
const HTML: [(&str, &str); 4] = [
    ("models.html", include_str!("models.html")),
    ("page.html", include_str!("page.html")),
    ("cause.html", include_str!("cause.html")),
    ("style.html", include_str!("style.css")),
];
/// Every space counts in these, so a statement has a line of its own, which starts with `%`. Nothing is
/// escaped: text from a backend needs one of the filters.
const TEXT: [(&str, &str); 12] = [
    ("brief.txt", include_str!("brief.txt")),
    ("changed.txt", include_str!("changed.txt")),
    ("cure.txt", include_str!("cure.txt")),
    ("bug.md", include_str!("bug.md")),
    ("cause.txt", include_str!("cause.txt")),
    ("summary.txt", include_str!("summary.txt")),
    ("pointers.txt", include_str!("pointers.txt")),
    ("summary.md", include_str!("summary.md")),
    ("certificate.md", include_str!("certificate.md")),
    ("facts.md", include_str!("facts.md")),
    ("invariants.md", include_str!("invariants.md")),
    ("known.md", include_str!("known.md")),
];

pub fn render(name: &str, context: Value) -> String {
    static ALL: LazyLock<Environment<'_>> = LazyLock::new(|| load().expect("the templates are valid"));
    ALL.get_template(name).and_then(|template| template.render(context)).expect("the templates fit the view")
}

fn load() -> Result<Environment<'static>, Error> {
    let mut all = Environment::new();
    HTML.iter().try_for_each(|(name, text)| all.add_template(name, text))?;
    all.set_syntax(SyntaxConfig::builder().line_statement_prefix("%").keep_trailing_newline(true).build()?);
    TEXT.iter().try_for_each(|(name, text)| all.add_template(name, text))?;
    all.add_filter("plain", phrases::plain);
    all.add_filter("cut", phrases::cut);
    all.add_filter("printable", phrases::printable);
    all.add_filter("block", phrases::block);
    all.add_filter("count_of", phrases::count);
    all.add_filter("up_to", phrases::up_to);
    all.add_filter("some_of", |names: Vec<String>| models::some_of(&names));
    all.add_filter("words", markdown::words);
    all.add_filter("code", markdown::code);
    all.add_filter("fenced", |text: &str, kind: Option<&str>| markdown::fenced(text, kind.unwrap_or("text")));
    all.add_filter("table_row", |cells: Vec<String>| markdown::row(&cells));
    Ok(all)
}

//! Taking entries out of a known-failures file without losing a comment.

use toml_edit::{
    ArrayOfTables, Decor, DocumentMut, Item, Key, RawString, Table, TableLike, Value,
    visit::{self, Visit},
};

/// The entries to `keep`, as `[[known]]` tables, and the comments that came after the last of them.
/// The comments of the other entries, and those around an inline list, stay where they were, as a
/// paragraph of their own.
pub fn take_entries(
    document: &mut DocumentMut,
    keep: impl Fn(&mut Table) -> bool,
) -> (ArrayOfTables, String) {
    let (mut loose, mut last) = (Comments::default(), Comments::default());
    let entries = match document.remove_entry("known") {
        Some((_, Item::ArrayOfTables(entries))) => entries,
        Some((key, Item::Value(Value::Array(list)))) => {
            loose.decor(key.leaf_decor());
            last.text(Some(list.trailing()));
            last.decor(list.decor());
            list.iter().filter_map(as_table).collect()
        }
        _ => ArrayOfTables::new(),
    };
    let mut kept = ArrayOfTables::new();
    for mut entry in entries {
        if keep(&mut entry) {
            let own = entry.decor().prefix().and_then(RawString::as_str).unwrap_or("\n").to_owned();
            entry.decor_mut().set_prefix(std::mem::take(&mut loose).paragraph() + &own);
            kept.push(entry);
        } else {
            loose.decor(entry.decor());
            loose.visit_table(&entry);
        }
    }
    loose.0.extend(last.0);
    (kept, loose.paragraph())
}

fn as_table(item: &Value) -> Option<Table> {
    let (mut table, mut above) = (item.as_inline_table()?.clone().into_table(), Comments::default());
    above.visit_value(item);
    let text = table.to_string();
    above.0.retain(|comment| !text.contains(comment));
    table.decor_mut().set_prefix(if above.0.is_empty() { "\n".to_owned() } else { above.paragraph() });
    Some(table)
}

#[derive(Default)]
struct Comments(Vec<String>);

impl Comments {
    fn text(&mut self, text: Option<&RawString>) {
        let lines = text.and_then(RawString::as_str).unwrap_or_default().lines();
        self.0.extend(lines.map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned));
    }

    fn decor(&mut self, decor: &Decor) {
        self.text(decor.prefix());
        self.text(decor.suffix());
    }

    /// With a blank line before it, unless there is no comment.
    fn paragraph(self) -> String {
        if self.0.is_empty() { String::new() } else { format!("\n{}\n", self.0.join("\n")) }
    }
}

impl<'a> Visit<'a> for Comments {
    fn visit_table_like(&mut self, table: &'a dyn TableLike) {
        for (name, item) in table.iter() {
            table.key(name).map(Key::leaf_decor).into_iter().for_each(|decor| self.decor(decor));
            self.visit_item(item);
        }
    }

    fn visit_value(&mut self, value: &'a Value) {
        self.text(value.decor().prefix());
        visit::visit_value(self, value);
        self.text(value.as_array().map(|list| list.trailing()));
        self.text(value.decor().suffix());
    }
}

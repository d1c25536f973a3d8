//! Reading a case as people write one, and saying where it is wrong.

use std::{fs, io::Read, path::Path, str::FromStr};

use offcheck_protocol::Device;
use serde::de::DeserializeOwned;
use toml::{Table, Value, de::DeTable};

use crate::{
    case::{Case, CaseError, FORMAT, MOST_RANKS, Tags, real::RealCase},
    oracle::{exact, exact::Place},
    support::suggest::suggest,
};

/// A model of a million modules, the most that a case may have, takes about this much to write.
const MAX_FILE_BYTES: u64 = 128 << 20;
/// The keys whose values are words of ours, in which case and `_` for `-` do not matter.
const WORDS: [&str; 14] = [
    "op",
    "kind",
    "role",
    "dtype",
    "stored",
    "to",
    "style",
    "join",
    "io",
    "ties",
    "fault",
    "reuse",
    "devices",
    "placeholders",
];

impl Case {
    /// Reads a case from a file, and checks that every name and step in it makes sense.
    pub fn read(path: &Path) -> Result<Self, CaseError> {
        Ok(Self::read_with_tags(path)?.0)
    }

    /// Checking a case shows what it contains.
    pub(crate) fn read_with_tags(path: &Path) -> Result<(Self, Tags), CaseError> {
        let unreadable = |message| CaseError { file: Some(path.to_owned()), line: None, message };
        let mut bytes = Vec::new();
        fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| unreadable(error.to_string()))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(unreadable(format!("a case file may be at most {} MiB", MAX_FILE_BYTES >> 20)));
        }
        let text =
            String::from_utf8(bytes).map_err(|_| unreadable("not UTF-8 text: save it as UTF-8".into()))?;
        Self::parse_with_tags(&text).map_err(|error| CaseError { file: Some(path.to_owned()), ..error })
    }

    fn parse_with_tags(text: &str) -> Result<(Self, Tags), CaseError> {
        let text = Text(text.strip_prefix('\u{feff}').unwrap_or(text));
        let mut table: Table = text.0.parse().map_err(|error: toml::de::Error| {
            text.error_at(error.span().map(|span| span.start), error.message().trim().to_owned())
        })?;
        text.check_format(table.remove("format"))?;
        tidy(&mut table);
        let (modules, tensors) = (text.items(&mut table, "modules")?, text.items(&mut table, "tensors")?);
        let (ties, steps) = (text.items(&mut table, "ties")?, text.items(&mut table, "steps")?);
        // Key by key first, so that an error has the line of its key.
        for (key, value) in &table {
            text.parse::<Case>(Table::from_iter([(key.clone(), value.clone())]).into(), key, None)?;
        }
        let mut case = Case { modules, tensors, ties, steps, ..text.parse(table.into(), "", None)? };
        let ranks = case.ranks.take().or(case.processes().into()).filter(|ranks| *ranks != 1);
        if ranks.is_some_and(|ranks| !(1..=MOST_RANKS).contains(&ranks)) {
            return Err(text.error("ranks", None, format!("`ranks` is from 1 to {MOST_RANKS}")));
        }
        *case.real.as_mut().map_or(&mut case.ranks, |real| &mut real.ranks) = ranks;
        if let Some(real) = &mut case.real {
            if !real.reuses() {
                real.reuse = std::mem::take(&mut case.reuse);
            }
            if real.layout.device == Device::Cpu {
                real.layout.device = real.layout.accelerators().pop_first().unwrap_or(Device::Cpu);
            }
        }
        if let Some(real) = &case.real {
            let bare = Case { about: case.about.clone(), ..real.clone().into() };
            let mixed = (case != bare)
                .then_some("a case with `real` has nothing else, but for `ranks`, `reuse` and `about`");
            mixed
                .or(real.problem())
                .map_or(Ok(()), |problem| Err(text.error("real", None, problem.into())))?;
        }
        let of_tree = exact::survey(&case)
            .map_err(|(Place(key, index), invalid)| text.error(key, Some(index), invalid.0))?;
        let tags = case.real.as_ref().map_or(of_tree, RealCase::tags);
        Ok((case, tags))
    }
}

impl FromStr for Case {
    type Err = CaseError;

    fn from_str(text: &str) -> Result<Self, CaseError> {
        Ok(Self::parse_with_tags(text)?.0)
    }
}

struct Text<'a>(&'a str);

impl Text<'_> {
    fn check_format(&self, format: Option<Value>) -> Result<(), CaseError> {
        let message = match format {
            Some(Value::Integer(format)) if format == i64::from(FORMAT) => return Ok(()),
            Some(Value::Integer(format)) if format > i64::from(FORMAT) => format!(
                "format {format} is newer than this offcheck, which reads format {FORMAT}: upgrade offcheck"
            ),
            _ => format!("a case starts with the line `format = {FORMAT}`"),
        };
        Err(self.error("format", None, message))
    }

    fn items<T: DeserializeOwned>(&self, table: &mut Table, key: &str) -> Result<Vec<T>, CaseError> {
        match table.remove(key) {
            None => Ok(Vec::new()),
            Some(Value::Array(items)) => items
                .into_iter()
                .enumerate()
                .map(|(index, item)| self.parse(item, key, Some(index)))
                .collect(),
            Some(_) => Err(self.error(key, None, format!("`{key}` is a list: write {key} = [ ... ]"))),
        }
    }

    fn parse<T: DeserializeOwned>(
        &self,
        value: Value,
        key: &str,
        index: Option<usize>,
    ) -> Result<T, CaseError> {
        value.try_into().map_err(|error: toml::de::Error| {
            let message = match error.message() {
                "invalid type: unit variant, expected string only" => {
                    format!("`{key}` needs a word in quotes")
                }
                message => with_suggestion(message),
            };
            self.error(key, index, message)
        })
    }

    /// Spans cost a second parse, which only a wrong file pays for.
    fn error(&self, key: &str, index: Option<usize>, message: String) -> CaseError {
        let offset = DeTable::parse(self.0).ok().and_then(|table| {
            let (name, value) = table.get_ref().iter().find(|(name, _)| name.get_ref() == key)?;
            let item = index.and_then(|index| value.get_ref().as_array()?.get(index));
            Some(item.map_or(name.span().start, |item| item.span().start))
        });
        self.error_at(offset, message)
    }

    fn error_at(&self, offset: Option<usize>, message: String) -> CaseError {
        let line = offset.map(|offset| 1 + self.0.bytes().take(offset).filter(|byte| *byte == b'\n').count());
        CaseError { file: None, line, message }
    }
}

/// Brings the spellings that mean one thing to one form.
fn tidy(table: &mut Table) {
    for (key, value) in table.iter_mut() {
        match value {
            Value::String(word) if WORDS.contains(&key.as_str()) => {
                *word = word.trim().to_ascii_lowercase();
                if matches!(key.as_str(), "dtype" | "stored") {
                    *word = word.trim_start_matches("torch.").to_owned();
                } else {
                    *word = word.replace(['_', ' '], "-");
                }
                if key == "kind" {
                    *word = word.trim_start_matches("nn.").replace("list", "-list").replace("dict", "-dict");
                    *word = word.replace("parallel", "-parallel").replace("--", "-");
                }
            }
            Value::Table(map) if key == "map" => *map = flatten("", std::mem::take(map)),
            // The names and values of options are the adapter's words.
            Value::Table(inner) if key != "options" => tidy(inner),
            Value::Array(items) => items.iter_mut().filter_map(Value::as_table_mut).for_each(tidy),
            _ => {}
        }
    }
}

/// TOML reads the unquoted key `block.a` as a table in a table, but in a map it is one name.
fn flatten(prefix: &str, map: Table) -> Table {
    let entries =
        map.into_iter().flat_map(|(key, value)| match (crate::support::path::join(prefix, &key), value) {
            (path, Value::Table(inner)) => flatten(&path, inner),
            entry => Table::from_iter([entry]),
        });
    entries.collect()
}

/// Turns serde's "unknown field `x`, expected one of `a`, `b`" into a suggestion if one is close.
fn with_suggestion(message: &str) -> String {
    let message = message.trim();
    let mut quoted = message.split('`').skip(1).step_by(2);
    match (message.split_once(", expected"), quoted.next()) {
        (Some((problem, _)), Some("reuse" | "ranks")) => {
            format!("{problem}: it belongs at the top, below `format`")
        }
        (Some((problem, _)), Some(word)) if problem.starts_with("unknown") => match suggest(word, quoted) {
            hint if hint.is_empty() => message.to_owned(),
            hint => format!("{problem}{hint}"),
        },
        _ => message.to_owned(),
    }
}

#[cfg(test)]
mod tests;

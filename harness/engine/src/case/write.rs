//! Writing a case as TOML, one module or step to a line.

use std::{
    fmt,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use serde::Serialize;
use toml::Value;

use super::{Case, FORMAT, Step};

impl Case {
    /// A hash of its contents.
    pub(crate) fn fingerprint(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(serde_json::to_vec(self).unwrap_or_default())
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Value::Table(mut fields) = value(self)? else { return Err(fmt::Error) };
        let (about, mut real) = (fields.remove("about"), fields.remove("real"));
        for key in ["ranks", "reuse"] {
            fields.extend(real.as_mut().and_then(|real| real.as_table_mut()?.remove_entry(key)));
        }
        writeln!(f, "format = {FORMAT}")?;
        for code in self.real.iter().flat_map(|real| real.named_code()) {
            writeln!(f, "# Replaying this case runs the code of {code:?}.")?;
        }
        for (key, field) in &fields {
            match field {
                Value::Array(items) if items.len() > 1 || key != "ties" => {
                    writeln!(f, "{key} = [")?;
                    items.iter().try_for_each(|item| writeln!(f, "  {item},"))?;
                    writeln!(f, "]")?;
                }
                _ => writeln!(f, "{key} = {field}")?,
            }
        }
        if let Some(Value::Table(mut real)) = real {
            let model = real.remove("model");
            writeln!(f, "\n[real]")?;
            real.iter().try_for_each(|(key, field)| writeln!(f, "{key} = {field}"))?;
            if let Some(Value::Table(mut model)) = model {
                let program = model.remove("program");
                write!(f, "\n[real.model]\n{model}")?;
                program.iter().try_for_each(|program| writeln!(f, "program = {program}"))?;
            }
        }
        if let Some(Value::Table(about)) = about {
            write!(f, "\n[about]\n{about}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        value(self)?.fmt(f)
    }
}

/// Fails only for an integer above `i64::MAX`, which reading and generating never produce.
fn value(item: &impl Serialize) -> Result<Value, fmt::Error> {
    Value::try_from(item).map_err(|_| fmt::Error)
}

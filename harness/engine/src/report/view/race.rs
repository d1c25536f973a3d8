//! What the drawing of a race says: a lane for each stream, with its access.

use minijinja::{Value, context, value::Serde};
use offcheck_protocol::race::{Access, Accesses};

use crate::report::wording;

pub fn lanes(race: &Accesses) -> Value {
    let lane = |access: &Access| {
        context! {
            stream => wording::stream(access.stream),
            deed => wording::deed(access).replace('`', ""),
            place => wording::place(&access.lines),
            lines => Serde(&access.lines),
        }
    };
    context! { lanes => vec![lane(&race.first), lane(&race.second)], freed_at => Serde(&race.freed_at) }
}

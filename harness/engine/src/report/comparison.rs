//! Several reports side by side.

use itertools::Itertools;
use offcheck_protocol::{Clause, Invariant};
use strum::VariantArray;

use super::{Report, Standing, markdown, phrases, text};

pub struct Comparison<'a> {
    pub reports: &'a [Report],
    /// Whether each clause gets a row, rather than each invariant.
    pub by_clause: bool,
}

/// How a format shows a name, and a standing.
struct Style {
    name: fn(&str) -> String,
    standing: fn(Standing) -> String,
}

impl Comparison<'_> {
    pub fn terminal(&self) -> String {
        phrases::columns(&self.rows(&Style { name: text::plain, standing: |it| it.to_string() }), "   ")
    }

    pub fn markdown(&self) -> String {
        markdown::table(&self.rows(&Style { name: markdown::code, standing: markdown::standing }))
    }

    fn rows(&self, style: &Style) -> Vec<Vec<String>> {
        let row = |label: &str, cell: &dyn Fn(&Report) -> String| {
            [label.to_owned()].into_iter().chain(self.reports.iter().map(cell)).collect::<Vec<_>>()
        };
        let name = |item: &dyn ToString| (style.name)(&item.to_string());
        let corner = if self.by_clause { "Clause" } else { "Invariant" };
        let mut rows = vec![row(corner, &|report| name(&text::title(&report.library)))];
        if self.by_clause {
            rows.extend(Clause::VARIANTS.iter().map(|clause| {
                row(&name(clause), &|report| (style.standing)(report.clause_standing(*clause)))
            }));
        } else {
            rows.extend(Invariant::VARIANTS.iter().map(|invariant| {
                row(&name(invariant), &|report| {
                    let (claimed, all) = report.claimed_share(*invariant);
                    let share = (1..all).contains(&claimed).then(|| format!(" ({claimed}/{all})"));
                    (style.standing)(report.standing(*invariant)) + &share.unwrap_or_default()
                })
            }));
        }
        rows.extend([
            row("Devices", &|report| text::hardware(&report.library, report.devices)),
            row("torch", &|report| {
                report.library.torch.as_ref().map_or("unknown".into(), |torch| name(torch))
            }),
            row("Seed", &|report| report.seed.map_or("none".into(), |seed| seed.to_string())),
            row("Cases", &|report| report.cases.to_string()),
            row("Observed by", &|report| {
                if report.library.self_observed { "itself" } else { "offcheck" }.into()
            }),
            row("Added by the adapter", &added),
            row("Verdict", &text::verdict),
        ]);
        rows
    }
}

fn added(report: &Report) -> String {
    let added = &report.library.added_by_adapter;
    if added.is_empty() { "nothing".into() } else { added.iter().join(", ") }
}

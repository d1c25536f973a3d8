//! The geometry of a drawn tree: elbows from parents to children, and arcs between tied tensors.

use serde::Serialize;

use crate::report::Row;

/// In pixels. The template takes both from here.
const ROW: usize = 28;
const INDENT: usize = 20;
/// As many as the style sheet has colours for ties.
const COLOURS: usize = 4;
/// How far the shortest and the longest arcs bulge.
const REACH: (usize, usize) = (18, 70);

#[derive(Serialize)]
pub struct Diagram {
    row_height: usize,
    indent: usize,
    /// One SVG path for all the elbows.
    branches: String,
    arcs: Vec<Arc>,
    arcs_width: usize,
    /// For each row, the colour of its tie, counting from 1.
    colours: Vec<Option<usize>>,
}

#[derive(Serialize)]
struct Arc {
    top: usize,
    bottom: usize,
    reach: usize,
    colour: usize,
}

fn middle(row: usize) -> usize {
    row * ROW + ROW / 2
}

pub fn lay_out(rows: &[Row]) -> Diagram {
    let (mut arcs, mut colours, mut ties) = (Vec::new(), vec![None; rows.len()], 0);
    for (index, row) in rows.iter().enumerate() {
        // Joining each name to the one before draws a tie of n names with n - 1 arcs.
        let tied = |other: &Row| row.tied_to.contains(&other.path) || other.tied_to.contains(&row.path);
        let Some(above) = rows[..index].iter().rposition(tied) else { continue };
        let colour = *colours[above].get_or_insert_with(|| {
            ties += 1;
            (ties - 1) % COLOURS + 1
        });
        colours[index] = Some(colour);
        let reach = (REACH.0 + 6 * (index - above - 1)).min(REACH.1);
        arcs.push(Arc { top: middle(above), bottom: middle(index), reach, colour });
    }
    let arcs_width = arcs.iter().map(|arc| arc.reach + 8).max().unwrap_or(0);
    Diagram { row_height: ROW, indent: INDENT, branches: branches(rows), arcs, arcs_width, colours }
}

fn branches(rows: &[Row]) -> String {
    let elbow = |(index, row): (usize, &Row)| {
        let parent = rows[..index].iter().rposition(|other| other.depth < row.depth)?;
        Some(format!("M{} {}V{}h10", rows[parent].depth * INDENT + 6, middle(parent) + 10, middle(index)))
    };
    rows.iter().enumerate().filter_map(elbow).collect()
}

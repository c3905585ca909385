//! Columns that line up.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

use crate::text::Inert;

/// A cell wider than this sticks out, so that one long name does not pad every row.
const WIDEST: usize = 100;

#[derive(Clone, Copy)]
pub enum Column {
    Left(&'static str),
    Right(&'static str),
}

/// Writes rows under their headings, or nothing if there are no rows. Cells are made [`Inert`].
pub fn write_table<const N: usize>(
    out: &mut impl Write,
    columns: [Column; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let headings = columns.map(|(Column::Left(text) | Column::Right(text))| text.to_owned());
    let rows = rows.into_iter().map(|row| row.map(|cell| Inert(&cell).to_string()));
    let rows: Vec<_> = [headings].into_iter().chain(rows).collect();
    if rows.len() == 1 {
        return Ok(());
    }
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widths = rows.iter().map(|row| row[column].width());
        widths.filter(|&width| width <= WIDEST).max().unwrap_or(0)
    });
    let mut line = String::new();
    for row in &rows {
        line.clear();
        for ((cell, column), width) in row.iter().zip(columns).zip(widths) {
            let padding = " ".repeat(width.saturating_sub(cell.width()));
            line.extend(match column {
                Column::Left(_) => [cell, &padding, "  "],
                Column::Right(_) => [&padding, cell, "  "],
            });
        }
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}

//! Columns that line up.

/// The lines of `rows`, each cell but a row's last padded to its column's width. A last cell widens no column.
pub fn aligned(rows: &[Vec<String>]) -> Vec<String> {
    let width = |column: usize| {
        let padded = rows.iter().filter(|it| it.len() > column + 1);
        padded
            .map(|it| it[column].chars().count())
            .max()
            .unwrap_or_default()
    };
    let widths =
        Vec::from_iter((0..rows.iter().map(Vec::len).max().unwrap_or_default()).map(width));
    let line = |row: &Vec<String>| {
        let cells = (row.iter().zip(&widths)).map(|(cell, &width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

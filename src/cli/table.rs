//! Lays out tables and figures for a terminal.

use crate::text::printable;

/// Every cell is made printable, because most come from clients.
pub fn table<const N: usize>(heads: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows = rows.into_iter().map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<_> = [heads.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

/// Writes a figure in five characters at most, with the prefixes k, M, G and T.
pub fn short(figure: f64) -> String {
    let (scale, prefix) = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|(scale, _)| figure >= 0.9995 * scale)
        .unwrap_or((1.0, ""));
    let scaled = figure / scale;
    let decimals = match scaled {
        0.0 | 99.95.. => 0,
        ..0.995 => 2,
        _ => 1,
    };
    format!("{scaled:.decimals$}{prefix}")
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

pub fn duration(seconds: u64) -> String {
    humantime::format_duration(std::time::Duration::from_secs(seconds)).to_string().replace(' ', "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_figure_keeps_its_size_in_five_characters() {
        let figures = [0.0, 0.017, 0.999, 12.34, 99.96, 999.7, 5.2e6, 3e12].map(short);
        assert_eq!(figures, ["0", "0.02", "1.0", "12.3", "100", "1.0k", "5.2M", "3.0T"]);
    }
}

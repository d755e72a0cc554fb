//! Reports that people open in a spreadsheet.

/// A cell of a CSV file that no spreadsheet takes for a formula.
pub fn as_text(cell: &str) -> String {
    format!("{}{cell}", if cell.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" })
}

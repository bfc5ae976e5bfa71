//! Makes text that someone else wrote fit for a log, a table or a terminal.

/// At most `max` bytes, cut between characters.
pub fn clip(text: &str, max: usize) -> &str {
    &text[..text.floor_char_boundary(max)]
}

/// Spells out what would drive a terminal, or turn the rest of the line around.
pub fn printable(text: &str) -> String {
    let is_active =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_active(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// Such as `"a", "b"`, or `none`.
pub fn quoted_list(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let quoted: Vec<_> = items.into_iter().map(|item| format!("\"{}\"", printable(item.as_ref()))).collect();
    if quoted.is_empty() { "none".into() } else { quoted.join(", ") }
}

/// For a path, a user or a user agent in a log line.
pub const MAX_FIELD_LENGTH: usize = 1024;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_acts_on_a_terminal_is_spelled_out() {
        assert_eq!(printable("é \"a\"\x1b[2J\n\u{9b}\u{202e}"), r#"é "a"\u{1b}[2J\n\u{9b}\u{202e}"#);
        assert_eq!(clip("aéb", 2), "a");
    }
}

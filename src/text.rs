//! Makes untrusted text safe to show in a log, a table or a terminal.

/// Returns at most `max` bytes of `text`, cut at a character boundary.
pub fn clip(text: &str, max: usize) -> &str {
    &text[..text.floor_char_boundary(max)]
}

/// Escapes control characters, Unicode line separators and the characters that change the direction of text.
pub fn printable(text: &str) -> String {
    let is_active =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_active(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// Formats the items as `"a", "b"`, or returns `none` if the list is empty.
pub fn quoted_list(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let quoted: Vec<_> = items.into_iter().map(|item| format!("\"{}\"", printable(item.as_ref()))).collect();
    if quoted.is_empty() { "none".into() } else { quoted.join(", ") }
}

/// The maximum length in bytes of a path, a user name or a user agent in a log line.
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

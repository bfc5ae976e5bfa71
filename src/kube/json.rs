//! Finds a member of a JSON object by its structure, reading no further than that member.
//!
//! Searching for the text would be wrong: `resourceVersion` also occurs in specs and annotations.

/// The path step that selects an array's first element.
pub const FIRST: &str = "[";

/// Returns the rest of `json`, starting at the value at `path`.
pub fn find<'a>(json: &'a [u8], path: &[&str]) -> Option<&'a [u8]> {
    path.iter()
        .try_fold(json, |value, key| if *key == FIRST { after(value, b'[') } else { member(value, key) })
}

/// Returns the string at `path`, without decoding its escapes.
pub fn string_at<'a>(json: &'a [u8], path: &[&str]) -> Option<&'a [u8]> {
    string(find(json, path)?).map(|(text, _)| text)
}

/// Returns the byte range of the value at `path`.
pub fn span(json: &[u8], path: &[&str]) -> Option<std::ops::Range<usize>> {
    let value = find(json, path)?;
    Some(json.len() - value.len()..json.len() - skip_value(value)?.len())
}

fn member<'a>(object: &'a [u8], key: &str) -> Option<&'a [u8]> {
    let mut rest = after(object, b'{')?;
    loop {
        let (name, tail) = string(rest)?;
        let value = after(tail, b':')?;
        if name == key.as_bytes() {
            return Some(value);
        }
        rest = after(skip_value(value)?, b',')?;
    }
}

fn after(text: &[u8], punctuation: u8) -> Option<&[u8]> {
    text.trim_ascii_start().strip_prefix(&[punctuation])
}

/// Splits a string's contents from what follows its closing quote.
fn string(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let text = after(text, b'"')?;
    let mut at = 0;
    loop {
        at += memchr::memchr2(b'"', b'\\', text.get(at..)?)?;
        if text[at] == b'"' {
            return Some((&text[..at], &text[at + 1..]));
        }
        at += 2;
    }
}

/// Skips one value, and returns the rest of the text, starting at the comma or bracket that ends the value.
fn skip_value(mut text: &[u8]) -> Option<&[u8]> {
    let mut depth = 0usize;
    loop {
        match text.first()? {
            b'"' => {
                text = string(text)?.1;
                continue;
            }
            b',' | b'}' | b']' if depth == 0 => return Some(text),
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        text = &text[1..];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decoys_in_strings_and_nested_objects_are_passed_over() {
        let json = br#"{"data":{"metadata":{"rv":"1"}},"a":["}\\",2],"b":"\"rv\":\"2\"",
            "metadata" : {"annotations":{"rv":"3"},"n":null,"rv":"4"}}"#;
        assert_eq!(string_at(json, &["metadata", "rv"]), Some(&b"4"[..]));
        assert_eq!(string_at(json, &["data", "rv"]), None);
    }
}

//! Moves a Table's column definitions from one watch event to another.

use crate::kube::json;

/// Returns the event's column definitions as JSON, if it has any.
pub fn columns(event: &[u8]) -> Option<&[u8]> {
    let span = json::span(event, PATH)?;
    Some(&event[span]).filter(|value| json::find(value, &[json::FIRST, "name"]).is_some())
}

/// Returns the event with these column definitions, or `None` if it has its own or is not a Table.
pub fn with_columns(event: &[u8], definitions: &[u8]) -> Option<Vec<u8>> {
    let span = json::span(event, PATH).filter(|_| columns(event).is_none())?;
    Some([&event[..span.start], definitions, &event[span.end..]].concat())
}

const PATH: &[&str] = &["object", "columnDefinitions"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_go_only_into_a_table_that_has_none() {
        let table = |columns: &str| {
            format!(r#"{{"type":"ADDED","object":{{"columnDefinitions":{columns},"rows":[]}}}}"#)
        };
        let first = table(r#"[{"name":"Name"},{"name":"]"}]"#);
        let definitions = columns(first.as_bytes()).unwrap();
        for empty in ["null", "[]"] {
            assert_eq!(with_columns(table(empty).as_bytes(), definitions).unwrap(), first.as_bytes());
        }
        assert_eq!(with_columns(first.as_bytes(), definitions), None);
        assert_eq!(with_columns(br#"{"type":"ERROR","object":{"code":410}}"#, definitions), None);
    }
}

//! Reads the few fields that the gateway needs from an object in Kubernetes's CBOR.

use ciborium::Value;

pub struct Object(Value);

impl Object {
    /// Returns `None` unless the body begins with CBOR's self-describing tag, as every object from an apiserver does.
    pub fn parse(body: &[u8]) -> Option<Self> {
        ciborium::from_reader(body.strip_prefix(&[0xd9, 0xd9, 0xf7])?).ok().map(Self)
    }

    pub fn text_at(&self, path: &[&str]) -> Option<&str> {
        text(self.at(path)?)
    }

    pub fn number_at(&self, path: &[&str]) -> Option<u64> {
        self.at(path)?.as_integer()?.try_into().ok()
    }

    fn at(&self, path: &[&str]) -> Option<&Value> {
        path.iter().try_fold(&self.0, |map, wanted| {
            map.as_map()?.iter().find(|(key, _)| text(key) == Some(wanted)).map(|(_, value)| value)
        })
    }
}

/// Reads a text string or a byte string. Kubernetes writes its strings, map keys included, as byte strings.
fn text(value: &Value) -> Option<&str> {
    value.as_text().or_else(|| str::from_utf8(value.as_bytes()?).ok())
}

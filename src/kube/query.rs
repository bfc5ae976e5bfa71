//! A query string, read as Go's `url.ParseQuery` reads it and never re-encoded.

use std::borrow::Cow;

use http::Uri;

#[derive(Clone, Copy, Debug)]
pub struct Query<'a>(&'a str);

impl<'a> Query<'a> {
    pub fn of(uri: &'a Uri) -> Self {
        Self(uri.query().unwrap_or(""))
    }

    /// Returns the first value of `key`. The apiserver ignores later ones.
    pub fn first(self, key: &str) -> Option<Cow<'a, [u8]>> {
        self.pairs().find_map(|pair| {
            let (name, value) = split(pair);
            if pair.contains(';') || *decode(name)? != *key.as_bytes() {
                return None;
            }
            decode(value)
        })
    }

    /// Reads a boolean parameter. Everything but `0` and `false` is true, the empty string included.
    pub fn flag(self, key: &str) -> Option<bool> {
        self.first(key).map(|value| *value != *b"0" && !value.eq_ignore_ascii_case(b"false"))
    }

    /// Returns the pairs as they were written, except those whose decoded name is in `keys`.
    pub fn without(self, keys: &'a [&'a str]) -> impl Iterator<Item = &'a str> {
        self.pairs().filter(move |pair| {
            decode(split(pair).0).is_none_or(|name| keys.iter().all(|key| *name != *key.as_bytes()))
        })
    }

    /// Whether Go ignores this pair.
    pub fn is_dropped(pair: &str) -> bool {
        pair.contains(';') || !has_valid_escapes(pair)
    }

    /// Returns the pairs as they were written.
    pub fn pairs(self) -> impl Iterator<Item = &'a str> {
        self.0.split('&').filter(|pair| !pair.is_empty())
    }
}

fn split(pair: &str) -> (&str, &str) {
    pair.split_once('=').unwrap_or((pair, ""))
}

/// Percent-decodes a name or a value. Returns `None` for a bad escape, which makes Go drop the whole pair.
fn decode(text: &str) -> Option<Cow<'_, [u8]>> {
    if !text.contains(['%', '+']) {
        return Some(Cow::Borrowed(text.as_bytes()));
    }
    has_valid_escapes(text).then(|| percent_encoding::percent_decode_str(&text.replace('+', " ")).collect())
}

pub fn has_valid_escapes(text: &str) -> bool {
    let is_escape = |rest: &str| rest.get(..2).is_some_and(|hex| hex.bytes().all(|b| b.is_ascii_hexdigit()));
    text.split('%').skip(1).all(is_escape)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_that_go_drops_does_not_count_as_the_first() {
        assert_eq!(Query("a=%zz&a=1;b&%61=x+y%21&a=3").first("a").as_deref(), Some(&b"x y!"[..]));
    }

    #[test]
    fn removal_covers_every_spelling_and_keeps_the_rest_as_written() {
        let kept: Vec<_> = Query("a=1&b=%2f+&%61=2&a&c;d").without(&["a"]).collect();
        assert_eq!(kept, ["b=%2f+", "c;d"]);
    }
}

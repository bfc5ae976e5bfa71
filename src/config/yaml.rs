//! Parses a YAML document into a tree that keeps line numbers and duplicate keys.
//!
//! Deserialising with serde would stop at the first problem.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use super::problem::{Origin, Problems};

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub origin: Origin,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Text(String),
    List(Vec<Node>),
    /// A map's entries. Each value's origin is the line of its key.
    Map(Vec<(String, Node)>),
}

impl Node {
    /// Returns the node at this path of map keys.
    pub fn at(&self, keys: &[&str]) -> Option<&Self> {
        keys.iter().try_fold(self, |node, key| match &node.value {
            Value::Map(entries) => entries.iter().find(|(name, _)| name == key).map(|(_, node)| node),
            _ => None,
        })
    }

    pub fn text_at(&self, keys: &[&str]) -> Option<&str> {
        if let Value::Text(text) = &self.at(keys)?.value { Some(text) } else { None }
    }

    /// Returns a list's items, or an empty slice if the node is not a list.
    pub fn items(&self) -> &[Self] {
        if let Value::List(items) = &self.value { items } else { &[] }
    }
}

/// Parses a file without validating its settings, such as another program's file. Only syntax errors are reported.
pub fn parse_document(path: &Path, text: &str) -> Result<Node, String> {
    let mut problems = Problems::default();
    parse(&path.into(), text.as_bytes(), &mut problems)
        .filter(|_| problems.is_empty())
        .ok_or_else(|| problems.to_string())
}

/// Parses a file and records its problems. Returns `None` if the file is not valid YAML at all.
pub fn parse(path: &Arc<Path>, bytes: &[u8], problems: &mut Problems) -> Option<Node> {
    let at = |line| Origin::File { path: path.clone(), line };
    let text = match decode(bytes) {
        // Text copied from a web page can contain no-break spaces, which are meant as ordinary spaces.
        Ok(text) => quote_ipv6_literals(&text.replace('\u{a0}', " ")),
        Err(line) => {
            problems.add(&at(line), "", "this is not UTF-8 text", "save the file as UTF-8");
            return None;
        }
    };
    let mut builder =
        Builder { parser: Parser::new_from_str(&text), path, anchors: HashMap::new(), nodes: 0 };
    let documents = match builder.documents() {
        Ok(documents) => documents,
        Err((line, fault)) => {
            let remedy = match text
                .lines()
                .nth(line.saturating_sub(1))
                .unwrap_or("")
                .trim_start_matches(' ')
                .chars()
                .next()
            {
                Some('\t') => "indent with spaces, not tabs",
                Some('`') => "remove the Markdown fence around the settings",
                _ => "check the indentation and the quotes on this line and the one before",
            };
            problems.add(&at(line), "", format!("not valid YAML: {fault}"), remedy);
            return None;
        }
    };
    let mut documents = documents.into_iter().filter(|document| !matches!(document.value, Value::Null));
    let first = documents.next().unwrap_or(Node { origin: at(1), value: Value::Map(Vec::new()) });
    if let Some(second) = documents.next() {
        problems.add(&second.origin, "", "a second YAML document starts here", "keep all settings in one");
    }
    Some(first)
}

/// Decodes UTF-8 or UTF-16, and accepts the byte-order marks that editors on Windows write. The error is the
/// number of the line at fault.
fn decode(bytes: &[u8]) -> Result<String, usize> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).map_err(|_| 1)
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest)
            .map(str::to_owned)
            .map_err(|error| 1 + memchr::memchr_iter(b'\n', &rest[..error.valid_up_to()]).count()),
    }
}

/// Puts quotes around addresses such as `[::1]:6443`. YAML would read one as a list with trailing text, which
/// nobody means.
fn quote_ipv6_literals(text: &str) -> String {
    let quote = |word: &str| {
        // In a one-line list, the word also includes the list's own brackets and commas.
        let start = usize::from(word.starts_with("[["));
        let literal = word[start..].trim_end().trim_end_matches([',', ']']);
        match literal.trim_end_matches('/').parse::<std::net::SocketAddrV6>() {
            Ok(_) => format!("{}'{literal}'{}", &word[..start], &word[start + literal.len()..]),
            Err(_) => word.to_owned(),
        }
    };
    text.split_inclusive([' ', '\t', '\n', ',']).map(quote).collect()
}

struct Builder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    path: &'a Arc<Path>,
    /// Each anchored node, with the number of nodes that it expands to.
    anchors: HashMap<usize, (Node, usize)>,
    nodes: usize,
}

type Syntax<T> = Result<T, (usize, String)>;

impl Builder<'_> {
    fn documents(&mut self) -> Syntax<Vec<Node>> {
        std::iter::from_fn(|| self.node(0).transpose()).collect()
    }

    /// Returns the next node, or `None` at the end of the list, map or file.
    fn node(&mut self, depth: usize) -> Syntax<Option<Node>> {
        let (event, span) = loop {
            match self
                .parser
                .next_event()
                .transpose()
                .map_err(|e| (e.marker().line(), e.info().to_owned()))?
            {
                Some((
                    Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd | Event::Nothing,
                    _,
                )) => {}
                Some(found) => break found,
                None => return Ok(None),
            }
        };
        let (line, before) = (span.start.line(), self.nodes);
        self.nodes += 1;
        if depth > MAX_DEPTH || self.nodes > MAX_NODES {
            return Err((line, "it is nested too deeply or expands too far".into()));
        }
        let (value, anchor) = match event {
            Event::Scalar(.., Some(tag)) if !tag.is_yaml_core_schema() => {
                return Err((line, "a value that begins with ! has to be in quotes".into()));
            }
            Event::Scalar(text, ScalarStyle::Plain, anchor, _) if matches!(&*text, "" | "~" | "null") => {
                (Value::Null, anchor)
            }
            Event::Scalar(text, _, anchor, _) => (Value::Text(text.into_owned()), anchor),
            Event::SequenceStart(anchor, _) => (
                Value::List(std::iter::from_fn(|| self.node(depth + 1).transpose()).collect::<Syntax<_>>()?),
                anchor,
            ),
            Event::MappingStart(anchor, _) => (Value::Map(self.entries(depth + 1, line)?), anchor),
            Event::Alias(anchor) => {
                let (node, size) =
                    self.anchors.get(&anchor).ok_or((line, "an alias refers to itself".to_owned()))?;
                self.nodes += size;
                (node.value.clone(), 0)
            }
            _ => return Ok(None),
        };
        let node = Node { origin: Origin::File { path: self.path.clone(), line }, value };
        if anchor != 0 {
            self.anchors.insert(anchor, (node.clone(), self.nodes - before));
        }
        Ok(Some(node))
    }

    fn entries(&mut self, depth: usize, line: usize) -> Syntax<Vec<(String, Node)>> {
        let mut entries = Vec::new();
        while let Some(key) = self.node(depth)? {
            let Value::Text(name) = key.value else {
                return Err((line, "a key of this map is not a word".into()));
            };
            let value = self.node(depth)?.map_or(Value::Null, |node| node.value);
            entries.push((name, Node { origin: key.origin, value }));
        }
        Ok(entries)
    }
}

/// Both limits are far beyond any real config. They keep a bad file from taking a running gateway down.
const MAX_DEPTH: usize = 16;
const MAX_NODES: usize = 100_000;

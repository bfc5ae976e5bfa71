//! What is wrong with a configuration, where, and what to do about it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::text::printable;

/// Where a setting came from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    File {
        path: Arc<Path>,
        line: usize,
    },
    Flag(&'static str),
    /// The command line as a whole, which is blamed for a missing setting when there is no config file.
    CommandLine,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub origin: Origin,
    /// The key at fault. It is empty if the problem does not concern a single key.
    pub key: String,
    pub fault: String,
    pub remedy: String,
}

/// All problems of a configuration, collected so that they can be fixed in one go.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Problems(Vec<Problem>);

impl Origin {
    /// Returns the folder that relative paths are resolved against. For a setting in a file it is that file's
    /// folder, as in a kubeconfig.
    pub(super) fn folder(&self) -> &Path {
        match self {
            Self::File { path, .. } => path.parent().unwrap_or(Path::new("")),
            Self::Flag(_) | Self::CommandLine => Path::new(""),
        }
    }
}

impl Problems {
    pub fn one(origin: &Origin, key: &str, fault: impl Into<String>, remedy: impl Into<String>) -> Self {
        let mut problems = Self::default();
        problems.add(origin, key, fault, remedy);
        problems
    }

    pub fn add(&mut self, origin: &Origin, key: &str, fault: impl Into<String>, remedy: impl Into<String>) {
        self.push(Problem {
            origin: origin.clone(),
            key: key.into(),
            fault: fault.into(),
            remedy: remedy.into(),
        });
    }

    pub fn extend(&mut self, other: Self) {
        other.0.into_iter().for_each(|problem| self.push(problem));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Problem> {
        self.0.iter()
    }

    fn push(&mut self, problem: Problem) {
        if !self.0.contains(&problem) {
            let place = self.0.partition_point(|earlier| earlier.origin <= problem.origin);
            self.0.insert(place, problem);
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File { path, line } => write!(f, "{}:{line}", path.display()),
            Self::Flag(flag) => f.write_str(flag),
            Self::CommandLine => f.write_str("command line"),
        }
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self.0.iter().map(Problem::to_string).collect();
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for Problems {}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = if self.key.is_empty() { String::new() } else { format!("{}: ", self.key) };
        // Keys, values and paths are the user's text, so control characters in them must not reach the terminal.
        f.write_str(&printable(&format!("{}: {key}{}; {}", self.origin, self.fault, self.remedy)))
    }
}

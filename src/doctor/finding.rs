//! The findings that the doctor reports.

use std::fmt::{self, Display};

use serde::Serialize;

use crate::text::printable;

#[derive(Debug, Serialize)]
pub struct Finding {
    pub level: Level,
    pub check: &'static str,
    /// Whether the check was made. It is false for a warning that says that the check could not be made.
    pub checked: bool,
    /// The server or the file at fault.
    pub subject: Option<String>,
    pub message: String,
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Error,
}

/// The findings of one check. A check passes only if it has no findings, so a check that was skipped cannot pass.
pub struct Check {
    name: &'static str,
    findings: Vec<Finding>,
}

impl Check {
    pub fn new(name: &'static str) -> Self {
        Self { name, findings: Vec::new() }
    }

    pub fn error(&mut self, subject: impl Display, message: impl Display, remedy: impl Display) {
        self.add(Level::Error, true, [&subject, &message, &remedy]);
    }

    pub fn warn(&mut self, subject: impl Display, message: impl Display, remedy: impl Display) {
        self.add(Level::Warning, true, [&subject, &message, &remedy]);
    }

    pub fn skip(&mut self, subject: impl Display, why: impl Display, remedy: impl Display) {
        self.add(Level::Warning, false, [&subject, &format_args!("not checked: {why}"), &remedy]);
    }

    /// Ends a check that could not begin.
    pub fn skip_all(self, subject: impl Display, why: impl Display) -> Vec<Finding> {
        self.left_out(subject, why, FIX_OTHERS_FIRST)
    }

    /// Works like `skip_all`, where no earlier finding is the cause.
    pub fn left_out(
        mut self,
        subject: impl Display,
        why: impl Display,
        remedy: impl Display,
    ) -> Vec<Finding> {
        self.skip(subject, why, remedy);
        self.findings
    }

    pub fn or_passed(mut self, message: impl Display) -> Vec<Finding> {
        if self.findings.is_empty() {
            let (check, message) = (self.name, message.to_string());
            self.findings.push(Finding {
                level: Level::Ok,
                check,
                checked: true,
                subject: None,
                message,
                remedy: None,
            });
        }
        self.findings
    }

    fn add(&mut self, level: Level, checked: bool, texts: [&dyn Display; 3]) {
        let [subject, message, remedy] = texts.map(ToString::to_string);
        let (subject, remedy) = (Some(subject), Some(remedy));
        self.findings.push(Finding { level, check: self.name, checked, subject, message, remedy });
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            Level::Ok => "ok",
            Level::Warning => "warning",
            Level::Error => "ERROR",
        };
        let subject = self.subject.as_ref().map(|subject| format!("{subject}: ")).unwrap_or_default();
        write!(f, "{level:<9}{:<22}{}", self.check, printable(&(subject + &self.message)))?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "\n{:31}-> {}", "", printable(remedy)))
    }
}

/// Splits an error into its fault and its remedy. The gateway's own errors put the remedy after a semicolon,
/// and `otherwise` is used for an error that has none.
pub fn fault_and_remedy<'a>(error: &'a str, otherwise: &'a str) -> (&'a str, &'a str) {
    error.split_once("; ").unwrap_or((error, otherwise))
}

/// The remedy for a check that could not be made because of an earlier finding.
pub const FIX_OTHERS_FIRST: &str = "fix the problems reported above, and run this again";
pub const NO_ENDPOINT: &str = "the listen address does not say which name clients use";
pub const NAME_THE_ENDPOINT: &str = "give the URL that clients use with --endpoint";

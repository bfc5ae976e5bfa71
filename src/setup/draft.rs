//! A gateway config that is being assembled from another program's configuration.

use serde_json::{Value, json};

#[derive(Debug, Default, PartialEq)]
pub struct Draft {
    pub listen: String,
    pub backends: Vec<String>,
    /// The other settings, each as a section, a key and a value.
    pub settings: Vec<(&'static str, &'static str, Value)>,
    /// Notes for the user about what was not carried over and what is left to do.
    pub notes: Vec<String>,
}

impl Draft {
    pub fn set(&mut self, section: &'static str, key: &'static str, value: impl Into<Value>) {
        self.settings.retain(|(old_section, old_key, _)| (*old_section, *old_key) != (section, key));
        self.settings.push((section, key, value.into()));
    }

    /// Renders the config. Every value is quoted, since all of them come from another program's file.
    pub fn to_yaml(&self) -> String {
        let mut lines = vec![
            "apiVersion: evenkeel/v1".to_owned(),
            format!("listen: {}", json!(self.listen)),
            "backends:".into(),
        ];
        lines.extend(self.backends.iter().map(|backend| format!("  - {}", json!(backend))));
        let mut settings: Vec<_> = self.settings.iter().collect();
        settings.sort_by_key(|(section, key, _)| (section, key));
        for section in settings.chunk_by(|a, b| a.0 == b.0) {
            lines.push(format!("{}:", section[0].0));
            lines.extend(section.iter().map(|(_, key, value)| format!("  {key}: {value}")));
        }
        lines.join("\n") + "\n"
    }
}

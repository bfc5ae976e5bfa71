//! Reads a kubeconfig's server, and changes it without touching another byte.

use std::path::Path;

use crate::config::Endpoint;
use crate::config::yaml::{self, Node};

/// Returns the address of the server that a kubeconfig points at.
pub fn endpoint(path: &Path) -> Result<Endpoint, String> {
    let url = server(path, &crate::files::read(path)?, None)?;
    Endpoint::parse(&url).map_err(|_| format!("{}: its server is not https://HOST:PORT", path.display()))
}

/// Returns the server URL of `cluster`, or else of the current context's cluster, or else of the only cluster.
fn server(path: &Path, text: &str, cluster: Option<&str>) -> Result<String, String> {
    let root = yaml::parse_document(path, text)?;
    let entries = |list: &str| root.at(&[list]).map_or(&[][..], Node::items);
    let named =
        |list: &str, name: &str| entries(list).iter().find(|entry| entry.text_at(&["name"]) == Some(name));
    let current = || named("contexts", root.text_at(&["current-context"])?)?.text_at(&["context", "cluster"]);
    let entry = match (cluster.or_else(current), entries("clusters")) {
        (Some(name), _) => named("clusters", name),
        (None, [only]) => Some(only),
        (None, _) => None,
    };
    entry.and_then(|entry| entry.text_at(&["cluster", "server"])).map(str::to_owned).ok_or_else(|| {
        let names: Vec<_> = entries("clusters").iter().filter_map(|entry| entry.text_at(&["name"])).collect();
        format!(
            "{}: found no server to use; its clusters are {}, and --cluster chooses one",
            path.display(),
            crate::text::quoted_list(names)
        )
    })
}

/// Returns the kubeconfig with its server changed to `url`. The old URL may also occur in comments and in
/// other clusters, so each occurrence is replaced in turn until parsing the result gives the new URL.
pub fn with_server(path: &Path, text: &str, cluster: Option<&str>, url: &str) -> Result<String, String> {
    let old = server(path, text, cluster)?;
    let mut edits =
        text.match_indices(&old).map(|(at, _)| [&text[..at], url, &text[at + old.len()..]].concat());
    edits.find(|edited| server(path, edited, cluster).is_ok_and(|server| server == url)).ok_or_else(|| {
        format!(
            "{}: its server is written with escapes or over several lines; change it by hand",
            path.display()
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO: &str = "# was https://a:1\r\nclusters:\r\n- cluster: {server: 'https://a:1'}\r\n  name: old\r\n\
        - cluster:\r\n    server: https://a:1 # ours\r\n  name: prod\r\n\
        contexts:\r\n- {name: me, context: {cluster: prod}}\r\ncurrent-context: me\r\n";

    #[test]
    fn only_the_chosen_clusters_server_changes() {
        let edit = |cluster| with_server(Path::new("config"), TWO, cluster, "https://b:2");
        assert_eq!(edit(None).unwrap(), TWO.replace("https://a:1 #", "https://b:2 #"));
        assert_eq!(edit(Some("old")).unwrap(), TWO.replace("'https://a:1'", "'https://b:2'"));
        assert!(edit(Some("none")).unwrap_err().contains(r#""old", "prod""#));
    }
}

use crate::setup::draft::{Draft, settings};

const UPSTREAM: &str =
    "upstream api { least_conn; server 10.0.0.1:6443 max_fails=2; server [fd00::2]:6443; }";

fn read(files: &[(&str, &str)]) -> Result<Draft, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    super::read(&folder.path().join(files[0].0), None)
}

fn with(outer: &str, inner: &str) -> Draft {
    let text = format!("stream {{ {outer} {UPSTREAM} server {{ listen 8443; proxy_pass api; {inner} }} }}");
    read(&[("nginx.conf", &text)]).unwrap()
}

#[test]
fn the_apiservers_server_is_found_through_includes() {
    let main = "\u{feff}http { include absent; log_format a '} ${a};'; }\r\nstream {\r\n  include *.stream; # {\r\n}";
    let api = format!(
        "{UPSTREAM}\nserver {{ listen *:8443; listen [::]:8443; proxy_pass \"api\"; proxy_connect_timeout 2; }}"
    );
    let other = "server { listen 443; proxy_pass 10.0.1.1:443; deny all; }";
    let draft = read(&[("nginx.conf", main), ("a.stream", &api), ("b.stream", other)]).unwrap();
    assert_eq!(
        (&*draft.listen, draft.backends.join(" ")),
        ("[::]:8443", "10.0.0.1:6443 [fd00::2]:6443".into())
    );
    assert_eq!(
        (&*settings(&draft), draft.notes.len(), draft.lost_restrictions.len()),
        ("dial=2s", 2, 0),
        "{draft:#?}"
    );
}

#[test]
fn allow_and_deny_are_carried_over_in_order_and_inherited_as_a_whole() {
    for (outer, inner, expected) in [
        ("", "allow 10.0.0.0/8; allow ::1; deny all;", "allowedSources=[10.0.0.0/8,::1/128]"),
        ("", "deny 10.0.0.0/9; allow 10.0.0.0/8; deny all;", "allowedSources=[10.128.0.0/9]"),
        ("allow 10.0.0.1; deny all;", "", "allowedSources=[10.0.0.1/32]"),
        ("deny all;", "deny 10.0.0.1;", "deniedSources=[10.0.0.1/32]"),
        ("", "allow 10.0.0.1;", ""),
    ] {
        let draft = with(outer, inner);
        assert_eq!((&*settings(&draft), draft.lost_restrictions.len()), (expected, 0), "{outer} {inner}");
    }
}

#[test]
fn a_udp_port_does_not_become_the_listen_address() {
    let text = "stream { server { listen 1 udp; listen 127.0.0.1:1; proxy_pass 10.0.0.1:6443; } }";
    assert_eq!(read(&[("nginx.conf", text)]).unwrap().listen, "127.0.0.1:1");
}

#[test]
fn every_other_restriction_is_reported_as_lost() {
    for (outer, inner) in [
        ("ssl_verify_client on;", ""),
        ("", "limit_conn addr 10;"),
        ("", "js_access main.check;"),
        ("", "preread_by_lua_block { if a then return end }"),
        ("", "listen 1 proxy_protocol; deny 10.0.0.1;"),
        ("", "deny office;"),
        ("", "include allow/*.conf;"),
        ("server { listen 192.0.2.1:8443; return no; }", ""),
    ] {
        assert_eq!(with(outer, inner).lost_restrictions.len(), 1, "{outer} {inner}");
    }
    let part = format!("{UPSTREAM} server {{ listen 1; proxy_pass api; }}");
    assert!(read(&[("part.conf", &part)]).unwrap().lost_restrictions[0].contains("give the main file"));
}

#[test]
fn a_file_that_cannot_be_used_names_its_cause() {
    for (text, cause) in [
        ("stream {\n server {", "nginx.conf:2: this block is never closed"),
        ("stream { a }", "a ; is missing"),
        ("}", "closes nothing"),
        ("include nginx.conf;", "nested more than"),
        ("include absent;", "cannot read"),
        ("http { server { proxy_pass https://a; } }", "no stream server"),
        ("stream { server { listen 1; proxy_pass $name; } }", "cannot share a port"),
        ("stream { server { listen 1; proxy_pass a:1; deny all; } }", "admit no client"),
    ] {
        let error = read(&[("nginx.conf", text)]).unwrap_err();
        assert!(error.contains(cause), "{text}: {error}");
    }
}

use super::read;
use crate::setup::draft::{Draft, settings};

const MIXED: &str = "\
defaults
    timeout connect 3000
listen stats
    bind :9000
    stats auth admin:hunter2
frontend ingress
    bind *:443
    default_backend nodes
backend nodes
    server a 10.0.1.1:443
frontend api # the one
    bind :::8443 accept-proxy
    default_backend masters
backend masters
    balance source
    server a 10.0.0.1:6443 check fall 2
    server b fd00::2:6443 check backup
    server c 10.0.0.3:6443 disabled
log-forward syslog
    bind :514
    maxconn 10
";

fn with_frontend(lines: &str) -> Draft {
    let routing = if lines.contains("use_backend") { "" } else { "default_backend b" };
    read(&format!("frontend f\nbind :1\n{lines}\n{routing}\nbackend b\nserver a 10.0.0.1:6443\n"), None)
        .unwrap()
}

#[test]
fn the_apiservers_proxy_is_found_and_what_is_lost_is_said() {
    let draft = read(MIXED, None).unwrap();
    assert_eq!(
        (&*draft.listen, draft.backends.join(" ")),
        ("[::]:8443", "10.0.0.1:6443 [fd00::2]:6443".into())
    );
    assert_eq!(settings(&draft), "dial=3000ms mode=source");
    let starts = [
        "line 12: clients that send",
        "line 17: a backup",
        "line 18",
        "\"stats\"",
        "\"ingress\"",
        "\"syslog\"",
    ];
    assert_eq!(draft.notes.len(), starts.len(), "{:#?}", draft.notes);
    assert!(
        draft.notes.iter().zip(starts).all(|(note, start)| note.starts_with(start)),
        "{:#?}",
        draft.notes
    );
}

#[test]
fn a_frontend_that_serves_other_things_too_is_refused() {
    let shared =
        MIXED.replace("    default_backend masters", "use_backend masters if sni\ndefault_backend nodes");
    assert!(read(&shared, None).unwrap_err().contains("cannot share a port"));
}

#[test]
fn a_guess_between_proxies_is_left_to_the_user() {
    assert!(read("", None).unwrap_err().contains("no frontend or listen section"));
    let odd_ports = MIXED.replace(":6443", ":7443");
    assert!(read(&odd_ports, None).unwrap_err().contains("--frontend"));
    assert_eq!(read(&odd_ports, Some("api")).unwrap().backends.len(), 2);
}

#[test]
fn each_side_inherits_from_its_own_defaults() {
    let text = "\
defaults base
    timeout connect 1s
defaults api from base
    balance source
    maxconn 1
defaults web
    timeout connect 9s
    maxconn 500
frontend f
    bind :1
    default_backend b
backend b from api
    server a 10.0.0.1:6443
";
    assert_eq!(settings(&read(text, None).unwrap()), "connections=500 dial=1s mode=source");
    assert!(read(&text.replace("b from api", "b from none"), None).unwrap_err().contains("line 12"));
}

#[test]
fn a_rule_sees_only_the_acls_of_its_own_section() {
    let text = "defaults d\nacl ok src 0.0.0.0/0\nlisten a\nbind :1\nacl ok src 10.0.0.1\n\
                tcp-request connection reject unless ok\nstick on src\nbalance roundrobin\nserver a 10.0.0.1:2\n";
    assert_eq!(settings(&read(text, None).unwrap()), "mode=source allowedSources=[10.0.0.1/32]");
}

#[test]
fn a_server_without_a_port_gets_the_clients() {
    let draft = read(
        "listen a\nbind :7443\nserver a one\nserver b two:+1\nserver c [fd00::1]\nserver d four:\n",
        None,
    );
    assert_eq!(draft.unwrap().backends, ["one:7443", "two:7444", "[fd00::1]:7443", "four:7443"]);
}

#[test]
fn rules_on_addresses_are_carried_over() {
    for (lines, expected) in [
        (
            "acl ok src 10.0.0.0/8 192.0.2.1#a\ntcp-request connection reject if !ok",
            "allowedSources=[10.0.0.0/8,192.0.2.1/32]",
        ),
        (
            "acl ok src 10.0.0.0/8\nacl ok src ::1\ntcp-request session reject unless ok",
            "allowedSources=[10.0.0.0/8,::1/128]",
        ),
        ("tcp-request connection silent-drop if { src 10.9.0.0/16 }", "deniedSources=[10.9.0.0/16]"),
        (
            "tcp-request content accept if LOCALHOST\ntcp-request content reject",
            "allowedSources=[127.0.0.0/8,::1/128]",
        ),
        (
            "tcp-request content reject if ! { src 10.0.0.0/8 } || { src 10.0.0.0/9 }",
            "allowedSources=[10.128.0.0/9]",
        ),
        (
            "tcp-request content reject if { src 10.0.0.0/8 } !{ src 10.0.0.0/9 }",
            "deniedSources=[10.128.0.0/9]",
        ),
        (
            "tcp-request connection accept\ntcp-request content reject if { src 10.0.0.1 }",
            "deniedSources=[10.0.0.1/32]",
        ),
        ("tcp-request connection reject if { src ::ffff:10.9.0.0/112 }", "deniedSources=[10.9.0.0/16]"),
        ("use_backend b if { src -m ip 10.0.0.0/8 }", "allowedSources=[10.0.0.0/8]"),
        ("tcp-request content accept if { req.ssl_hello_type 1 }\ntcp-request content reject", ""),
        ("tcp-request content accept if { req.len gt 0 }", ""),
    ] {
        let draft = with_frontend(lines);
        assert_eq!((&*settings(&draft), &draft.lost_restrictions), (expected, &Vec::new()), "{lines}");
    }
}

#[test]
fn every_other_restriction_is_reported_as_lost() {
    for lines in [
        "tcp-request content reject unless { req.ssl_sni -i api.example }",
        "tcp-request connection reject if { sc0_conn_rate gt 10 }",
        "tcp-request connection reject if undefined",
        "tcp-request connection reject unless { src office.example }",
        "tcp-request connection reject unless { src -f /nonexistent/list }",
        "tcp-request content accept if { req.ssl_sni a }\ntcp-request content reject unless { src 10.0.0.1 }",
        "tcp-request content accept if { req_ssl_hello_type 1 }\ntcp-request content reject unless { src 10.0.0.1 }",
        "tcp-request content accept if { req_ssl_hello_type 1 }\ntcp-request content accept if { src 10.0.0.1 }\n\
         tcp-request content reject",
        "tcp-request connection reject if { src -f /dev/null }",
        "bind :2 \"${OPTIONS[*]}\"",
        "bind :2 ssl crt \"$CERT\"\nuse_backend b\nglobal\nssl-default-bind-options strict-sni",
        "tcp-request content lua.check",
        "tcp-request connection expect-proxy layer4\ntcp-request session reject if { src 10.0.0.1 }",
        "use_backend b if { req.ssl_sni -i api.example }",
        "http-request deny unless { src 10.0.0.0/8 }",
        "http-request auth realm hunter2",
        "bind :2 ssl crt a.pem ca-file ca.pem verify required",
        "bind :2 interface eth1",
        "rate-limit sessions 10",
        "tcp-request connection \"$ACTION\" unless { src 10.0.0.1 }",
        "use_backend elsewhere unless { src 10.0.0.0/8 }\ndefault_backend b",
        "use_backend %[src,map_ip(a.map)]\ndefault_backend b",
        "use_backend b\nfrontend closed\nbind 192.0.2.1:1",
    ] {
        let draft = with_frontend(lines);
        assert_eq!(draft.lost_restrictions.len(), 1, "{lines}: {draft:#?}");
        assert!(!format!("{draft:?}").contains("hunter2"));
    }
}

#[test]
fn the_listen_address_takes_the_same_families() {
    for (binds, listen, expected) in [
        ("bind :::1 v6only", "[::]:1", "allowedSources=[::/0]"),
        ("bind *:1\nbind :::1 v6only", "[::]:1", ""),
        ("bind 10.0.0.1:1,:::1", "10.0.0.1:1", ""),
    ] {
        let draft = read(&format!("listen a\n{binds}\nserver a 10.0.0.1:2\n"), None).unwrap();
        assert_eq!((&*draft.listen, &*settings(&draft)), (listen, expected), "{binds}");
    }
}

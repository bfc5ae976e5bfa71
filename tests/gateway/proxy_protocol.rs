//! Tests the PROXY protocol, with which a TCP balancer passes on the client's real address.

use lab::client::Dial;
use lab::control_plane::ControlPlane;

use crate::rig::gateway_for;

#[tokio::test]
async fn a_header_counts_from_a_trusted_source_and_is_refused_from_any_other() {
    let plane = ControlPlane::start_with(1, &[]).await;
    let rule = "rules: [{name: far, match: {sources: [198.51.100.0/24]}, deny: true}]";
    let gateway =
        gateway_for(&plane).args(&["--proxy-protocol-from", "127.0.9.0/24"]).config(rule).start().await;
    let call = async |source: [u8; 4], prelude: &[u8], id: &str| {
        let dial = Dial { source: Some(source.into()), prelude: prelude.into(), ..gateway.admin_dial() };
        dial.client()
            .call("GET", "/version")
            .header("audit-id", id)
            .try_reply()
            .await
            .map(|reply| reply.status)
            .ok()
    };
    let v2 = |command: u8, family: u8, rest: &[u8]| {
        [b"\r\n\r\n\0\r\nQUIT\n", &[command, family, 0, rest.len() as u8][..], rest].concat()
    };
    let (balancer, v1) = ([127, 0, 9, 1], b"PROXY TCP4 192.0.2.7 192.0.2.1 1000 8443\r\n".to_vec());
    let with_extension = v2(0x21, 0x11, &[192, 0, 2, 8, 192, 0, 2, 1, 3, 232, 32, 251, 4, 0, 1, 0]);
    for (header, client) in [
        (v1.clone(), "192.0.2.7"),
        (b"PROXY TCP6 2001:db8::7 2001:db8::1 1000 8443\r\n".to_vec(), "2001:db8::7"),
        (with_extension.clone(), "192.0.2.8"),
        (b"PROXY UNKNOWN\r\n".to_vec(), "127.0.9.1"),
        (v2(0x20, 0, &[]), "127.0.9.1"),
    ] {
        let id = fastrand::u64(..).to_string();
        assert_eq!(call(balancer, &header, &id).await, Some(200), "{client}");
        let find = async || plane.servers[0].audit().into_iter().find(|entry| entry["auditID"] == id);
        assert_eq!(lab::until_some("it is audited", find).await["sourceIPs"][0], client);
    }
    assert_eq!(call(balancer, b"PROXY TCP4 198.51.100.1 192.0.2.1 1 1\r\n", "far").await, Some(403));

    let stranger = [127, 0, 8, 1];
    for (source, header) in [
        (stranger, &v1[..]),
        (stranger, &with_extension),
        (balancer, b""),
        (balancer, b"PROXY TCP4 nonsense\r\n"),
    ] {
        assert_eq!(call(source, header, "refused").await, None);
    }
    assert_eq!(call(stranger, b"", "plain").await, Some(200));
}

//! How a connection selects its cluster.

use lab::client::{Cut, Dial, Protocol, Raw};
use lab::sandbox::Port;
use serde_json::json;

use super::{RealTenant, launch, whose};
use crate::rig::CONFIG_MAPS;

#[tokio::test]
async fn the_server_name_or_the_address_selects_the_cluster_and_the_host_header_never_does() {
    let ((blue, green), own) = (RealTenant::start_both().await, Port::reserve());
    let clusters = [
        blue.settings(json!({"serverNames": ["Blue.Example", "*.blue.example"], "listen": own.address()})),
        green.settings(json!({"default": true})),
    ];
    let gateway = launch(&blue.plane.sandbox, &blue, &json!({"clusters": clusters})).start().await;
    for (address, server_name, tenant) in [
        (gateway.address(), Some("blue.example"), &blue),
        (gateway.address(), Some("api.blue.example"), &blue),
        (gateway.address(), Some("green.example"), &green),
        (gateway.address(), None, &green),
        (own.address(), None, &blue),
        (own.address(), Some("green.example"), &blue),
    ] {
        for protocol in [Protocol::Http2, Protocol::Http1] {
            let client = Dial { address, server_name, protocol, ..tenant.alice(&gateway) }.client();
            assert_eq!(whose(&client).await, tenant.name, "{address} {server_name:?} {protocol:?}");
        }
    }
    let kubectl = ["get", "configmap", "whose", "-o", "jsonpath={.data.cluster}"];
    assert_eq!(blue.plane.kubectl(&blue.alice(&gateway), &kubectl).await.ok(), "blue");

    let path = format!("{CONFIG_MAPS}/whose");
    let reply =
        blue.alice(&gateway).client().call("GET", &path).header("host", "green.example").reply().await;
    assert_eq!(reply.ok()["data"]["cluster"], "blue");
    let mut raw = Raw::connect(&blue.alice(&gateway).protocol(Protocol::Http1)).await;
    for target in [path.clone(), format!("https://green.example{path}")] {
        raw.write(format!("GET {target} HTTP/1.1\r\nHost: green.example\r\n\r\n")).await;
        assert_eq!(raw.response().await.unwrap().ok()["data"]["cluster"], "blue");
    }

    // The default cluster's certificate has this name, so only the gateway can have refused it.
    let unknown = Dial { server_name: Some("other.example"), ..green.alice(&gateway) }.connect().await;
    assert!(
        matches!(&unknown, Err(Cut::NoConnection(why)) if why.contains("UnrecognisedName")),
        "{unknown:?}"
    );
    lab::until("the failure is counted", async || {
        gateway.try_metric("tls_failures_total", &[("reason", "unknown_name")]).await == Some(1.0)
    })
    .await;
}

//! The ConfigMaps through which gateways talk. `docs/replicas.md` shows their formats.
//!
//! Each has one key, whose value is JSON with a `version`. All but the orders belong to the gateway that wrote them, and
//! are labelled with its id.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::clock::UnixSeconds;
use crate::cluster::{ApiClient, ApiError, FIELD_MANAGER};
use crate::kube::objects::{ConfigMap, List, ObjectMeta};
use crate::overrides::Orders;

/// Everything but the answers, as of one list.
pub struct SharedObjects {
    pub version: String,
    /// The shared orders, or why they cannot be read.
    pub orders: Result<Orders, String>,
    /// It is empty if no order has ever been shared.
    pub orders_version: String,
    pub gateways: Vec<Stored<GatewayRecord>>,
    pub questions: Vec<Stored<Message>>,
}

pub struct Stored<T> {
    pub name: String,
    /// The id of the gateway that wrote it.
    pub author: String,
    pub contents: T,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GatewayRecord {
    pub name: String,
    pub renewed_at: UnixSeconds,
}

/// A question or an answer.
#[derive(Serialize, Deserialize)]
pub struct Message {
    /// The name of the gateway that wrote it.
    pub from: String,
    pub body: Value,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    contents: T,
}

pub async fn read_shared(api: &mut ApiClient) -> Result<SharedObjects, ApiError> {
    let list = list(api, "evenkeel%2Fkind+in+(overrides,question,gateway)").await?;
    let shared = list.items.iter().find(|item| item.metadata.name == ORDERS);
    let text = shared.map(|shared| shared.data.get(KEY).map_or("", String::as_str));
    Ok(SharedObjects {
        orders: text.map_or(Ok(Orders::default()), |text| Orders::parse(text.as_bytes())),
        orders_version: shared.map(|shared| shared.metadata.resource_version.clone()).unwrap_or_default(),
        gateways: stored(&list, "gateway"),
        questions: stored(&list, "question"),
        version: list.metadata.resource_version,
    })
}

/// Returns when the orders or the questions have changed since the objects were read, or after `seconds`.
pub async fn until_changed(api: &mut ApiClient, version: &str, seconds: u64) -> Result<(), ApiError> {
    let selector = "labelSelector=evenkeel%2Fkind+in+(overrides,question)";
    api.until_event(&format!(
        "{CONFIG_MAPS}?watch=true&{selector}&resourceVersion={version}&timeoutSeconds={seconds}"
    ))
    .await
}

/// Fails with a conflict if another gateway has written since `version`. Two first writes can overwrite each other,
/// which the loser sees and mends in its next round.
pub async fn write_orders(api: &mut ApiClient, orders: &Orders, version: &str) -> Result<(), ApiError> {
    write(api, ORDERS, &[(KIND, "overrides")], orders.to_json(), version).await
}

pub async fn write_record(api: &mut ApiClient, own_id: &str, record: GatewayRecord) -> Result<(), ApiError> {
    let labels = [(KIND, "gateway"), (AUTHOR, own_id)];
    write(api, &format!("gateway-{own_id}"), &labels, versioned(record), "").await
}

pub async fn write_question(
    api: &mut ApiClient,
    own_id: &str,
    name: &str,
    question: Message,
) -> Result<(), ApiError> {
    write(api, name, &[(KIND, "question"), (AUTHOR, own_id)], versioned(question), "").await
}

pub async fn write_answer(
    api: &mut ApiClient,
    own_id: &str,
    question: &str,
    answer: Message,
) -> Result<(), ApiError> {
    let labels = [(KIND, "answer"), (AUTHOR, own_id), ("evenkeel/question", question)];
    write(api, &answer_name(own_id, question), &labels, versioned(answer), "").await
}

pub async fn read_answers(api: &mut ApiClient, question: &str) -> Result<Vec<Stored<Message>>, ApiError> {
    Ok(stored(&list(api, &format!("evenkeel%2Fquestion%3D{question}")).await?, "answer"))
}

pub fn answer_name(own_id: &str, question: &str) -> String {
    format!("{question}-answer-{own_id}")
}

pub async fn delete(api: &mut ApiClient, name: &str) -> Result<(), ApiError> {
    api.delete(&format!("{CONFIG_MAPS}/{name}"), None).await
}

/// Deletes a gateway's record, its questions and its answers.
pub async fn delete_all_of(api: &mut ApiClient, id: &str) -> Result<(), ApiError> {
    api.delete(&format!("{CONFIG_MAPS}?labelSelector=evenkeel%2Fgateway%3D{id}"), None).await
}

async fn list(api: &mut ApiClient, selector: &str) -> Result<List<ConfigMap>, ApiError> {
    let list = api.get(&format!("{CONFIG_MAPS}?labelSelector={selector}")).await?;
    list.ok_or(ApiError::Unanswered("the apiserver does not serve ConfigMaps yet".into()))
}

async fn write(
    api: &mut ApiClient,
    name: &str,
    labels: &[(&str, &str)],
    text: String,
    version: &str,
) -> Result<(), ApiError> {
    let labels = labels.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    let metadata =
        ObjectMeta { name: name.into(), labels, resource_version: version.into(), ..ObjectMeta::default() };
    let object = ConfigMap { metadata, data: [(KEY.into(), text)].into() };
    api.apply(&format!("{CONFIG_MAPS}/{name}"), FIELD_MANAGER, &object).await
}

fn versioned(contents: impl Serialize) -> String {
    json!(Versioned { version: 1, contents }).to_string()
}

/// Leaves out what is malformed, or in a later format.
fn stored<T: DeserializeOwned>(list: &List<ConfigMap>, kind: &str) -> Vec<Stored<T>> {
    let read = |ConfigMap { metadata, data }: &ConfigMap| {
        let Versioned { version, contents } = serde_json::from_str(data.get(KEY)?).ok()?;
        let (name, author) = (metadata.name.clone(), metadata.labels.get(AUTHOR)?.clone());
        (version == 1 && metadata.labels.get(KIND)? == kind).then_some(Stored { name, author, contents })
    };
    list.items.iter().filter_map(read).collect()
}

const CONFIG_MAPS: &str = "/api/v1/namespaces/evenkeel/configmaps";
const ORDERS: &str = "overrides";
const KEY: &str = "json";
const KIND: &str = "evenkeel/kind";
const AUTHOR: &str = "evenkeel/gateway";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_stays_readable_and_a_later_one_is_left_out() {
        let item = |kind: &str, text: &str| json!({"metadata": {"name": "n", "labels": {KIND: kind, AUTHOR: "0f"}}, "data": {KEY: text}});
        let items = [
            item("gateway", r#"{"version":1,"name":"m1 (0.0.0.0:8443)","renewedAt":1800000000,"later":0}"#),
            item("gateway", r#"{"version":2,"name":"m2","renewedAt":1}"#),
            item("gateway", "{"),
            item("question", r#"{"version":1,"from":"m1","body":{"kind":"status"}}"#),
        ];
        let list = serde_json::from_value(json!({"items": items})).unwrap();
        let gateways: Vec<_> =
            stored::<GatewayRecord>(&list, "gateway").into_iter().map(|one| one.contents.name).collect();
        assert_eq!(gateways, ["m1 (0.0.0.0:8443)"]);
        assert_eq!(stored::<Message>(&list, "question")[0].contents.body["kind"], "status");
    }
}

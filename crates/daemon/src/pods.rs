//! Follows the annotations of one node's pods. It asks the API server for metadata only.

use crate::error::{ApiError, Error};
use crate::rules::{Mode, Treatment};
use pagefit_types::Budget;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use ureq::tls::{PemItem, RootCerts, TlsConfig};

const PREFIX: &str = "pagefit/";
const MIRROR: &str = "kubernetes.io/config.mirror";
const WATCH: Duration = Duration::from_secs(600);
const PATIENCE: Duration = Duration::from_secs(15);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    /// Its namespace, and the part of its name that its successor will have too.
    pub workload: String,
    pub wish: Treatment,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: String,
    name: String,
    namespace: String,
    generate_name: Option<String>,
    resource_version: String,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Metadata,
    items: Option<Vec<Object>>,
}

#[derive(Deserialize)]
struct Event {
    r#type: String,
    object: Object,
}

impl Metadata {
    /// The UID in its cgroup's name. The API server has only a mirror of a static pod, which
    /// notes the hash that the kubelet uses. Anyone may write that annotation, so it must not name
    /// an ordinary pod, whose UID has dashes.
    fn kubelet_uid(&self) -> &str {
        self.annotations.get(MIRROR).filter(|hash| !hash.contains('-')).unwrap_or(&self.uid)
    }

    /// None unless it opts in.
    fn pod(&self) -> Result<Option<Pod>, String> {
        let mut wish = Treatment::new(Mode::Ignore);
        let own = self.annotations.iter().filter_map(|(k, v)| Some((k.strip_prefix(PREFIX)?, v)));
        for (key, value) in own {
            let budget =
                || Budget::from_user(value).map_err(|error| format!("{PREFIX}{key}: {error}"));
            match key {
                "mode" => wish.mode = Mode::try_from(value.clone())?,
                "budget" => wish.budget = budget()?,
                "huge-budget" => wish.huge_budget = Some(budget()?),
                _ => return Err(format!("{PREFIX}{key} is none of mode, budget and huge-budget")),
            }
        }
        let stem = self.generate_name.as_deref().unwrap_or(&self.name).trim_end_matches('-');
        let hash = self.labels.get("pod-template-hash").map_or("", String::as_str);
        let stem = stem.strip_suffix(hash).unwrap_or(stem).trim_end_matches('-');
        // A CronJob's runs are numbered by the minute.
        let is_run = |end: &str| end.len() >= 8 && end.bytes().all(|byte| byte.is_ascii_digit());
        let stem =
            stem.rsplit_once('-').filter(|parts| is_run(parts.1)).map_or(stem, |parts| parts.0);
        let workload = format!("{}/{stem}", self.namespace);
        Ok((wish.mode != Mode::Ignore).then_some(Pod { workload, wish }))
    }
}

#[derive(Default)]
struct Known {
    /// By the kubelet's UID. A pod whose annotations are wrong has the reason, which is logged once.
    pods: BTreeMap<String, Result<Pod, String>>,
    is_current: bool,
}

#[derive(Clone, Default)]
pub struct Pods(Arc<Mutex<Known>>);

struct Client {
    agent: ureq::Agent,
    url: String,
    node: String,
    /// It is read for each request, since the kubelet renews it.
    token: PathBuf,
}

impl Client {
    fn new(node: &str, account: &Path) -> Result<Self, ApiError> {
        let setting = |name| std::env::var(name).or(Err(ApiError::NoPod(name)));
        let (host, port) =
            (setting("KUBERNETES_SERVICE_HOST")?, setting("KUBERNETES_SERVICE_PORT")?);
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let path = account.join("ca.crt");
        let pem = std::fs::read(&path).map_err(|error| ApiError::Account(path, error))?;
        let roots = ureq::tls::parse_pem(&pem).filter_map(|item| match item {
            Ok(PemItem::Certificate(certificate)) => Some(certificate),
            _ => None,
        });
        #[allow(
            deprecated,
            reason = "it is not post-quantum, but the other takes minutes to build"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::from(roots.collect::<Vec<_>>()))
            .unversioned_rustls_crypto_provider(provider.into());
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .proxy(None)
            .max_redirects(0)
            .timeout_connect(Some(PATIENCE))
            .timeout_global(Some(WATCH + PATIENCE));
        let (url, token) = (format!("https://{host}:{port}/api/v1/pods"), account.join("token"));
        Ok(Self { agent: config.build().into(), url, node: node.into(), token })
    }

    fn get(&self, kind: &str, query: &[(&str, &str)]) -> Result<impl Read + use<>, ApiError> {
        let token = std::fs::read_to_string(&self.token)
            .map_err(|error| ApiError::Account(self.token.clone(), error))?;
        let request = (self.agent.get(&self.url))
            .query("fieldSelector", format!("spec.nodeName={}", self.node))
            .query_pairs(query.iter().copied())
            .header("Accept", format!("application/json;as={kind};g=meta.k8s.io;v=v1"))
            .header("Authorization", format!("Bearer {}", token.trim()));
        Ok(BufReader::new(request.call()?.into_body().into_reader()))
    }
}

impl Pods {
    /// Reads the pods once, and then follows them in a thread.
    pub fn follow(node: &str, account: &Path) -> Result<Self, Error> {
        let (pods, client) = (Self::default(), Client::new(node, account));
        let listed = client.and_then(|client| Ok((pods.list(&client)?, client)));
        let (version, client) = listed.map_err(|error| Error::Pods(node.into(), error))?;
        let own = pods.clone();
        std::thread::Builder::new().spawn(move || own.keep_watching(&client, version))?;
        Ok(pods)
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, uid: &str) -> Option<Pod> {
        self.known().pods.get(uid)?.clone().ok()
    }

    pub fn is_current(&self) -> bool {
        self.known().is_current
    }

    fn update(&self, found: &Metadata) {
        let Some(pod) = found.pod().transpose() else {
            self.known().pods.remove(found.kubelet_uid());
            return;
        };
        let before = self.known().pods.insert(found.kubelet_uid().into(), pod.clone());
        if let (Err(why), true) = (&pod, before.as_ref() != Some(&pod)) {
            tracing::warn!("pod {}/{} is left alone: {why}", found.namespace, found.name);
        }
    }

    /// Returns the version to watch from.
    fn list(&self, client: &Client) -> Result<String, ApiError> {
        let list: Object = serde_json::from_reader(
            client.get("PartialObjectMetadataList", &[("resourceVersion", "0")])?,
        )?;
        let items = list.items.unwrap_or_default();
        items.iter().for_each(|item| self.update(&item.metadata));
        let mut known = self.known();
        known.pods.retain(|uid, _| items.iter().any(|item| item.metadata.kubelet_uid() == uid));
        known.is_current = true;
        Ok(list.metadata.resource_version)
    }

    fn watch(&self, client: &Client, version: &str) -> Result<(), ApiError> {
        let seconds = WATCH.as_secs().to_string();
        let query = [("watch", "1"), ("resourceVersion", version), ("timeoutSeconds", &seconds)];
        let stream = client.get("PartialObjectMetadata", &query)?;
        for event in serde_json::Deserializer::from_reader(stream).into_iter() {
            let Event { r#type, object } = event?;
            match r#type.as_str() {
                "ADDED" | "MODIFIED" => self.update(&object.metadata),
                "DELETED" => _ = self.known().pods.remove(object.metadata.kubelet_uid()),
                // The version has grown too old.
                _ => break,
            }
        }
        Ok(())
    }

    /// While the server cannot be reached, the pods keep what they last asked for.
    fn keep_watching(&self, client: &Client, version: String) {
        let (mut version, mut wait) = (Ok(version), Duration::ZERO);
        loop {
            match version.and_then(|version| self.watch(client, &version)) {
                Ok(()) => wait = Duration::ZERO,
                Err(error) if std::mem::take(&mut self.known().is_current) => {
                    tracing::warn!("cannot follow the pods: {error}");
                    wait = Duration::ZERO;
                }
                Err(_) => {}
            }
            wait = (wait * 2).clamp(Duration::from_secs(1), LONGEST_WAIT);
            std::thread::sleep(wait);
            version = self.list(client);
        }
    }
}

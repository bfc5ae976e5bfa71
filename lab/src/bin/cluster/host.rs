//! One host of the cluster: a Debian root with systemd, in namespaces of its own.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use lab::sandbox::Finished;
use serde_json::Value;
use tokio::process::Command;

use crate::{guide, wait};

/// Its address is 10.0.0.`number`, and its pods' are in 10.244.`number`.0/24.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    pub name: &'static str,
    pub number: u8,
    work: PathBuf,
}

impl Host {
    /// Starts a host that has containerd, and the programs and images of a Kubernetes release.
    pub async fn boot(work: &Path, name: &'static str, number: u8, release: &str) -> Self {
        let host = Self { name, number, work: work.into() };
        let log = std::fs::File::create(work.join(format!("{name}.log"))).unwrap();
        let mut boot = Command::new(work.join("boot"));
        boot.args([name, &number.to_string()])
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        let mut process = boot.spawn().unwrap();
        wait::until("systemd is up", async || {
            let log = || std::fs::read_to_string(work.join(format!("{name}.log"))).unwrap();
            assert!(process.try_wait().unwrap().is_none(), "{name} did not boot: {}", log());
            host.succeeds("systemctl is-active --quiet multi-user.target").await
        })
        .await;
        let init = host.init_process();
        outside(&format!(
            "ip link add {name} type veth peer name eth0 netns {init}; ip link set {name} master bridge0 up"
        ))
        .await
        .ok();
        // kubeadm wants a default route. This one ends at the bridge.
        host.run(&format!(
            "ip link set lo up; ip address add {}/24 dev eth0; ip link set eth0 up
             ip route add default via 10.0.0.100; echo 1 > /proc/sys/net/ipv4/ip_forward
             for other in 1 2 3 4 5; do [ $other = {number} ] || ip route add 10.244.$other.0/24 via 10.0.0.$other; done
             systemctl enable --now containerd; systemctl enable kubelet; ln -s /opt/kube{{ctl,let}} /usr/local/bin",
            host.ip()
        ))
        .await;
        host.import_images("/share/images/all/*").await;
        host.install_kubernetes(release).await;
        host
    }

    /// Installs a release's programs, and on a master its images. It restarts nothing.
    pub async fn install_kubernetes(&self, release: &str) {
        self.run(&format!("ln -sf /share/kubernetes-{release}/* /opt")).await;
        if self.name.starts_with('m') {
            self.import_images(&format!("/share/images/{release}/*")).await;
        }
    }

    pub async fn import_images(&self, files: &str) {
        self.run(&format!("for image in {files}; do ctr --namespace k8s.io images import $image; done"))
            .await;
    }

    pub fn ip(&self) -> String {
        format!("10.0.0.{}", self.number)
    }

    pub fn address(&self, port: u16) -> SocketAddr {
        ([10, 0, 0, self.number], port).into()
    }

    /// Returns where one of the host's files is, as seen from outside.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.init_process()).into()
    }

    pub fn read(&self, path: &str) -> String {
        std::fs::read_to_string(self.path(path)).unwrap()
    }

    pub fn write(&self, path: &str, contents: &str) {
        lab::pki::replace(&self.path(path), contents);
    }

    /// Replaces text in a file, as an operator would with an editor.
    pub fn edit(&self, path: &str, old: &str, new: &str) {
        let contents = self.read(path);
        assert!(contents.contains(old), "{}:{path} lacks {old:?}", self.name);
        self.write(path, &contents.replace(old, new));
    }

    /// Runs a bash script that has to succeed, and returns its output.
    pub async fn run(&self, script: &str) -> String {
        let run = self.try_run(script).await;
        assert!(run.success, "this failed on {}:\n{script}\n{}{}", self.name, run.stdout, run.stderr);
        run.stdout.trim().into()
    }

    pub async fn succeeds(&self, script: &str) -> bool {
        self.try_run(script).await.success
    }

    pub async fn try_run(&self, script: &str) -> Finished {
        finish(Command::new(self.work.join("enter")).args([self.name, script]), script).await
    }

    /// Runs the block of a guide that contains `text`. In the guides, 10.0.0.1 and m1 stand for the master at hand.
    pub async fn follow(&self, page: &str, text: &str) -> String {
        self.run(&self.as_subject_of(&guide::block(page, text))).await
    }

    pub fn as_subject_of(&self, commands: &str) -> String {
        commands.replace("10.0.0.1:", &format!("{}:", self.ip())).replace(" m1", &format!(" {}", self.name))
    }

    pub async fn gateway_status(&self) -> Option<Value> {
        serde_json::from_str(&self.try_run("evenkeel status --output json").await.stdout).ok()
    }

    /// Returns the state in which this host's gateway sees the apiserver of `master`.
    pub async fn backend_state(&self, master: &Self) -> Option<String> {
        let (status, name) = (self.gateway_status().await?, master.address(6443).to_string());
        let backend = status["backends"].as_array()?.iter().find(|backend| backend["name"] == name)?;
        backend["state"].as_str().map(str::to_owned)
    }

    pub async fn unit_property(&self, name: &str) -> String {
        self.run(&format!("systemctl show --property {name} --value evenkeel")).await
    }

    /// Cuts the host's link before its processes end, so that no peer is told.
    pub async fn lose_power(&self) {
        outside(&format!("ip link set {} down; kill -KILL {}", self.name, self.init_process())).await.ok();
    }

    fn init_process(&self) -> u32 {
        let processes = self.work.join(format!("cgroup/{}/host/init.scope/cgroup.procs", self.name));
        std::fs::read_to_string(processes).unwrap().lines().next().unwrap().parse().unwrap()
    }
}

/// Runs a script beside the bridge, outside every host.
pub async fn outside(script: &str) -> Finished {
    finish(Command::new("bash").args(["-e", "-c", script]), script).await
}

async fn finish(command: &mut Command, script: &str) -> Finished {
    let output = tokio::time::timeout(
        Duration::from_mins(10),
        command.stdin(Stdio::null()).kill_on_drop(true).output(),
    );
    output.await.unwrap_or_else(|_| panic!("this did not end:\n{script}")).unwrap().into()
}

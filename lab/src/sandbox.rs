//! A folder and a group of processes that go away together, even if this process is killed.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustix::process::Pid;
pub use rustix::process::Signal;
use socket2::{Domain, Socket, Type};

pub struct Sandbox {
    dir: PathBuf,
    /// A process that leads the process group, and so keeps the group's id from being reused.
    anchor: Child,
    /// A process that cleans up when its input closes, which happens however this process ends.
    janitor: Child,
    names: AtomicU32,
}

/// A child process that is killed on drop. Its log is shown if the test is failing.
pub struct Process {
    child: Child,
    log: PathBuf,
    _sandbox: Arc<Sandbox>,
}

/// A port that stays reserved while nothing listens on it, so that a server can restart there.
pub struct Port(Socket);

/// The result and the output of a program that has exited.
#[derive(Debug)]
pub struct Finished {
    pub success: bool,
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new() -> Arc<Self> {
        let dir = tempfile::Builder::new().prefix("evenkeel-lab-").tempdir().unwrap().keep();
        let detached = |command: &mut Command| {
            command.process_group(0).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
        };
        let anchor = detached(Command::new("sleep").arg("1000000").stdin(Stdio::null()));
        let script = r#"read _; kill -s KILL -- "-$0"; rm -rf "$1" || { sleep 1; rm -rf "$1"; }"#;
        let janitor = detached(
            Command::new("sh").args(["-c", script, &anchor.id().to_string()]).arg(&dir).stdin(Stdio::piped()),
        );
        Arc::new(Self { dir, anchor, janitor, names: AtomicU32::new(0) })
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.join(name)
    }

    /// Returns a path that nothing else in the sandbox uses.
    pub fn fresh_path(&self, name: &str) -> PathBuf {
        self.path(format!("{}-{name}", self.names.fetch_add(1, Relaxed)))
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.fresh_path(name);
        std::fs::write(&path, contents).unwrap();
        path
    }

    /// Builds a command that sees none of the user's proxies, kubeconfigs or caches.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .env_clear()
            .env("HOME", &self.dir)
            .env("TMPDIR", &self.dir)
            .envs(std::env::var("PATH").map(|path| ("PATH", path)));
        command.current_dir(&self.dir).process_group(self.anchor.id() as i32).stdin(Stdio::null());
        command
    }

    pub fn spawn(self: &Arc<Self>, name: &str, command: &mut Command) -> Process {
        let log = self.fresh_path(&format!("{name}.log"));
        let file = File::create(&log).unwrap();
        let child = command.stdout(file.try_clone().unwrap()).stderr(file).spawn();
        Process {
            child: child.unwrap_or_else(|error| panic!("cannot start {name}: {error}")),
            log,
            _sandbox: self.clone(),
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        drop(self.janitor.stdin.take());
        let _ = self.janitor.wait();
        let _ = self.anchor.wait();
    }
}

/// Runs a command from `Sandbox::command` to its end.
pub async fn run(command: Command) -> Finished {
    let what = format!("{:?}", command.get_program());
    let output =
        crate::promptly(&what, tokio::process::Command::from(command).kill_on_drop(true).output()).await;
    output.unwrap_or_else(|error| panic!("cannot run {what}: {error}")).into()
}

impl From<Output> for Finished {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { success: output.status.success(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

impl Finished {
    /// Returns the standard output. Panics if the program failed.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.success, "the command failed:\n{}{}", self.stdout, self.stderr);
        self.stdout
    }
}

impl Process {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Returns a figure from `/proc/PID/status`, such as `VmRSS`, in bytes.
    pub fn memory(&self, figure: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(figure)?.strip_prefix(':')).unwrap();
        1024 * line.trim().trim_end_matches(" kB").parse::<u64>().unwrap()
    }

    /// Returns the CPU time of all the process's threads, also of those that have ended, in user space and in the kernel.
    pub fn cpu_time(&self) -> std::time::Duration {
        let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(self.id() as i32));
        clock.unwrap().now().unwrap().into()
    }

    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "{} has exited", self.log.display());
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits up to two minutes for the process to exit. An apiserver that has watches open takes one minute.
    pub async fn exit(&mut self) -> ExitStatus {
        let start = std::time::Instant::now();
        loop {
            match self.child.try_wait().unwrap() {
                Some(status) => return status,
                None => {
                    assert!(start.elapsed() < 2 * crate::TIMEOUT, "{} does not exit", self.log.display())
                }
            }
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Waits until a line of the log contains `text`, and returns the first such line.
    pub async fn logs(&self, text: &str) -> String {
        let line = async || self.log().lines().find(|line| line.contains(text)).map(str::to_owned);
        crate::until_some(&format!("{} holds {text:?}", self.log.display()), line).await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let shown = if self.log.to_string_lossy().contains("gateway") { 40 } else { 4 };
            let tail: Vec<_> = log.lines().rev().take(shown).collect();
            eprintln!("--- the end of {}", self.log.file_name().unwrap_or_default().display());
            tail.iter().rev().for_each(|line| eprintln!("{line:.400}"));
        }
    }
}

impl Port {
    pub fn reserve() -> Self {
        Self::reserve_on(Ipv4Addr::LOCALHOST.into())
    }

    pub fn reserve_on(ip: IpAddr) -> Self {
        Self::reserve_at(SocketAddr::new(ip, 0))
    }

    /// A bound socket that does not listen keeps the kernel from handing the port out, yet lets a
    /// server that sets `SO_REUSEADDR` listen there.
    pub fn reserve_at(address: SocketAddr) -> Self {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        #[cfg(not(target_os = "linux"))]
        socket.set_reuse_port(true).unwrap();
        socket.bind(&address.into()).unwrap();
        Self(socket)
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap().as_socket().unwrap()
    }

    pub fn listen(&self) -> tokio::net::TcpListener {
        let address = self.address();
        let socket =
            if address.is_ipv4() { tokio::net::TcpSocket::new_v4() } else { tokio::net::TcpSocket::new_v6() }
                .unwrap();
        socket.set_reuseaddr(true).unwrap();
        #[cfg(not(target_os = "linux"))]
        socket.set_reuseport(true).unwrap();
        // A process that another test is starting holds a copy of the last listener here until it calls exec.
        let deadline = std::time::Instant::now() + crate::TIMEOUT;
        while let Err(error) = socket.bind(address) {
            assert!(
                error.kind() == std::io::ErrorKind::AddrInUse && std::time::Instant::now() < deadline,
                "{address}: {error}"
            );
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        socket.listen(4096).unwrap()
    }
}

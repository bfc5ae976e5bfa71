//! Runs a program in a pseudo-terminal, and reads its screen as a terminal emulator shows it.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, ExitStatus};
use std::sync::{Arc, Mutex};

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};

use crate::sandbox::Sandbox;

pub struct Terminal {
    child: Child,
    keyboard: File,
    emulator: Arc<Mutex<vt100::Parser>>,
}

impl Terminal {
    pub fn run(sandbox: &Sandbox, program: &str, args: &[&str], [columns, rows]: [u16; 2]) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&keyboard).unwrap();
        termios::tcsetwinsize(
            &keyboard,
            Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
        )
        .unwrap();
        let side = || pty::ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        // The program must find this terminal as its own, and not the one that the tests were started from.
        let mut command = sandbox.command("setsid");
        command.args(["--ctty", program]).args(args);
        let child = command.stdin(side()).stdout(side()).stderr(side()).spawn().unwrap();
        let emulator = Arc::new(Mutex::new(vt100::Parser::new(rows, columns, 0)));
        let (mut output, screen) = (keyboard.try_clone().unwrap(), Arc::downgrade(&emulator));
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let (Ok(length @ 1..), Some(screen)) = (output.read(&mut bytes), screen.upgrade()) {
                screen.lock().unwrap().process(&bytes[..length]);
            }
        });
        Self { child, keyboard, emulator }
    }

    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits until the screen holds all these texts, and returns it.
    pub async fn shows(&self, texts: &[&str]) -> String {
        let contents = || self.emulator.lock().unwrap().screen().contents();
        let is_shown =
            async || Some(contents()).filter(|screen| texts.iter().all(|text| screen.contains(text)));
        crate::until_some(&format!("{texts:?} replaces\n{}", contents()), is_shown).await
    }

    /// Waits until the program has exited, and has left the terminal as it found it.
    pub async fn exit(mut self) -> ExitStatus {
        let status = crate::until_some("the program exits", async || self.child.try_wait().unwrap()).await;
        crate::until("the screen is restored", async || {
            !self.emulator.lock().unwrap().screen().alternate_screen()
        })
        .await;
        assert!(termios::tcgetattr(&self.keyboard).unwrap().local_modes.contains(LocalModes::ECHO));
        status
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

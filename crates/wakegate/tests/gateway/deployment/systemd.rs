//! The units in `deploy/`, under a real systemd. It runs in a container that has no network and
//! shares the host's `/usr`, read-only.

use super::podman::{Podman, write_file};
use crate::docs::find_doc_example;
use crate::fixture::*;

const CONFIG_PATH: &str = "etc/wakegate/wakegate.toml";
/// A `command` function, and a `start` function whose daemon stays in the gateway's cgroup.
const FUNCTIONS_CONFIG: &str = "
state_file = '/var/lib/wakegate/state'
access_log = '/var/log/wakegate/access.jsonl'

[[function]]
name = 'command'
routes = 'command.test'
command = ['busybox', 'httpd', '-f', '-p', '127.0.0.1:{port}', '-h', '/srv']

[[function]]
name = 'daemon'
routes = 'daemon.test'
upstream = 'http://127.0.0.1:3002'
start = ['busybox', 'httpd', '-p', '127.0.0.1:3002', '-h', '/srv']
stop = ['true']
";
/// Replaces the units of an ordinary boot with the few that the gateway's recipes need.
const ROOT_FILES: [(&str, &str); 8] = [
    ("etc/passwd", "root:x:0:0::/root:/bin/sh\n"),
    ("etc/group", "root:x:0:\n"),
    ("etc/machine-id", ""),
    ("srv/index.html", "hello"),
    (
        "etc/systemd/system/sysinit.target",
        "[Unit]\nWants=systemd-journald.service systemd-sysusers.service\nAfter=systemd-sysusers.service",
    ),
    ("etc/systemd/system/default.target", "[Unit]\nWants=dbus.service\nAfter=dbus.service"),
    (
        "etc/systemd/system/notes.service",
        "[Service]\nExecStart=busybox httpd -f -p 127.0.0.1:3001 -h /srv",
    ),
    ("etc/systemd/system/other.service", "[Service]\nExecStart=sleep 60"),
];

/// A booted container in which the units are installed and started as the manual describes.
struct SystemdContainer {
    podman: Podman,
}

impl SystemdContainer {
    fn boot_with_config(config: &str) -> Self {
        let container = Self { podman: Podman::new() };
        for (path, content) in ROOT_FILES {
            container.write_file(path, content);
        }
        let polkit_rule = find_doc_example("recipes.md", "// /etc/polkit-1/");
        container.write_file("etc/polkit-1/rules.d/50-wakegate.rules", &polkit_rule);
        container.write_file(CONFIG_PATH, config);
        // `SYS_ADMIN` lets systemd create the mount namespace of `ProtectSystem`.
        container.podman.run_script(&format!(
            "root={root}
             mkdir -p $root/var/lib $root/var/log && mkdir -m 1777 $root/var/tmp
             for name in bin sbin lib lib64; do ln -s usr/$name $root/$name; done
             ln -s /run $root/var/run && ln -s /usr/lib/os-release $root/etc/os-release
             podman run --detach --name host --network none --systemd always --cap-add SYS_ADMIN \
                 --security-opt apparmor=unconfined --volume /usr:/usr:ro \
                 --tmpfs /usr/lib/systemd/system/sysinit.target.wants:notmpcopyup \
                 --tmpfs /usr/local/bin:notmpcopyup --volume {PROGRAM}:/usr/local/bin/wakegate:ro \
                 --volume $PWD/deploy:/deploy:ro --rootfs $root /lib/systemd/systemd",
            root = container.podman.directory.get_path("root").display()
        ));
        wait_until("systemd to boot", || {
            container.try_script("systemctl is-active default.target")
        });
        container.run_script(&find_doc_example("deployment.md", "# Install the units"));
        container
    }

    fn write_file(&self, relative_path: &str, content: &str) {
        write_file(&self.podman.directory.get_path("root").join(relative_path), content);
    }

    /// Runs `script` in the container, and returns its standard output. Panics if it fails.
    #[track_caller]
    fn run_script(&self, script: &str) -> String {
        self.write_file("script", script);
        self.podman.run_script("podman exec host sh -ex /script")
    }

    /// Runs `script` in the container, and returns whether it succeeded.
    fn try_script(&self, script: &str) -> bool {
        self.run_script(&format!("if {script} >&2; then echo succeeded; fi")) == "succeeded"
    }

    /// Returns the body of `GET /` for `host`, from the port of the socket unit.
    fn fetch_page(&self, host: &str) -> String {
        self.run_script(&format!(
            "curl -sS --max-time 20 --noproxy '*' -H 'Host: {host}' 127.0.0.1:80"
        ))
    }

    fn get_property(&self, name: &str) -> String {
        self.run_script(&format!("systemctl show --value --property {name} wakegate.service"))
    }

    /// The ids of the `httpd` processes whose command line has `arguments`.
    fn find_httpd_pids(&self, arguments: &str) -> String {
        self.run_script(&format!("busybox ps | busybox awk '/[h]ttpd {arguments}/ {{ print $1 }}'"))
    }
}

impl Drop for SystemdContainer {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.podman.run_script("podman exec host journalctl -n 60 || true"));
        }
    }
}

#[test]
#[ignore = "needs podman and systemd, as root"]
fn systemctl_reload_fails_for_a_rejected_config() {
    let container = SystemdContainer::boot_with_config(FUNCTIONS_CONFIG);
    let main_pid = container.get_property("MainPID");
    for rejected_config in ["workers = 0", ""] {
        container.write_file(CONFIG_PATH, rejected_config);
        assert!(!container.try_script("systemctl reload wakegate"), "{rejected_config:?}");
        assert_eq!(container.fetch_page("command.test"), "hello");
    }
    container.write_file(CONFIG_PATH, &FUNCTIONS_CONFIG.replace("command.test", "new.test"));
    container.run_script("systemctl reload wakegate");
    assert_eq!(container.fetch_page("new.test"), "hello");
    assert_eq!(container.get_property("MainPID"), main_pid);
}

#[test]
#[ignore = "needs podman and systemd, as root"]
fn restart_and_crash_end_commands_and_leave_daemons_running() {
    let container = SystemdContainer::boot_with_config(FUNCTIONS_CONFIG);
    assert_eq!(container.get_property("OOMPolicy"), "continue");
    assert_eq!(container.fetch_page("daemon.test"), "hello");
    let find_daemon_pids = || container.find_httpd_pids("-p 127.0.0.1:3002");
    wait_until("one daemon process", || find_daemon_pids().parse::<u32>().is_ok());
    let daemon_pid = find_daemon_pids();
    for script in ["systemctl restart wakegate", "systemctl kill --kill-who=main -s KILL wakegate"]
    {
        assert_eq!(container.fetch_page("command.test"), "hello");
        assert_ne!(container.find_httpd_pids("-f"), "");
        container.run_script(script);
        wait_until("the command to exit", || container.find_httpd_pids("-f").is_empty());
        assert_eq!(container.fetch_page("daemon.test"), "hello");
        wait_until("only the first daemon to run", || find_daemon_pids() == daemon_pid);
    }
    container.run_script("test -s /var/lib/wakegate/state; test -s /var/log/wakegate/access.jsonl");
}

#[test]
#[ignore = "needs podman, systemd and polkit, as root"]
fn unit_recipe_starts_and_stops_only_its_unit() {
    let recipe = find_doc_example("recipes.md", "# A systemd unit");
    let other_function = recipe.replace("notes", "other").replace("3001", "3002");
    let container =
        SystemdContainer::boot_with_config(&format!("{other_function}{recipe}idle_timeout = '1s'"));
    assert_eq!(container.fetch_page("notes.example.com"), "hello");
    wait_until("the unit to stop", || !container.try_script("systemctl is-active notes"));
    assert!(container.fetch_page("other.example.com").contains("wake-failed"));
    assert!(!container.try_script("systemctl is-active other"));
}

//! Podman with private storage, which never contacts a registry.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use crate::docs::get_repository_path;
use crate::fixture::*;

/// Dropping it removes its containers. Its images are in `directory`.
pub struct Podman {
    pub directory: TestDirectory,
}

impl Podman {
    /// Writes the programs `podman` and `docker` to a directory of [`Self::get_search_path`].
    pub fn new() -> Self {
        let directory = TestDirectory::new();
        let root = directory.get_root().display();
        directory.write(
            "containers.conf",
            format!(
                "[containers]\ndefault_ulimits = ['nofile=1024:1024', 'nproc=1024:1024']\n\
                 [engine]\nruntime = 'runc'\ncgroup_manager = 'cgroupfs'\nevents_logger = 'file'\n\
                 lock_type = 'file'\npull_policy = 'never'\ntmp_dir = '{root}/tmp'\n\
                 [network]\nnetwork_config_dir = '{root}/networks'"
            ),
        );
        let script = format!(
            "CONTAINERS_CONF={root}/containers.conf BUILDAH_LAYERS=false exec /usr/bin/podman \
             --root {root}/storage --runroot {root}/run --storage-driver vfs \"$@\""
        );
        for name in ["bin/podman", "bin/docker"] {
            write_script(&directory.get_path(name), &script);
        }
        Self { directory }
    }

    /// A value for `PATH` in which `podman` and `docker` are this instance.
    pub fn get_search_path(&self) -> String {
        format!("{}:{}", self.directory.get_path("bin").display(), std::env::var("PATH").unwrap())
    }

    /// Runs the shell `script` in the repository root, and returns its standard output. Panics if
    /// one of its commands fails.
    #[track_caller]
    pub fn run_script(&self, script: &str) -> String {
        let output = self.build_shell_command(script).output().unwrap();
        let (exit_code, stdout, stderr) = decode_output(output);
        assert_eq!(exit_code, 0, "{script}\n{stdout}{stderr}");
        stdout.trim().into()
    }

    /// Imports an image of BusyBox under each of `names`. `add_files` receives its root directory.
    pub fn import_busybox_image(&self, names: &str, add_files: impl FnOnce(&Path)) {
        let root = self.directory.get_path("image");
        self.run_script(&format!(
            "mkdir -p {0}/bin && cd {0} && mkdir -m 1777 tmp && cp /bin/busybox bin/
             for applet in $(busybox --list); do [ -e bin/$applet ] || ln -s busybox bin/$applet; done",
            root.display()
        ));
        add_files(&root);
        self.run_script(&format!(
            "tar -C {} -c . | podman import --quiet --change ENV=PATH=/usr/local/bin:/bin - localhost/base
             podman tag localhost/base {names}",
            root.display()
        ));
    }

    fn build_shell_command(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-ec", script]).env("PATH", self.get_search_path());
        command.current_dir(get_repository_path(""));
        command
    }
}

impl Drop for Podman {
    fn drop(&mut self) {
        let _ = self.build_shell_command("podman rm --all --force --time 0").output();
    }
}

/// Writes `content` to `path`, and creates its parent directories.
pub fn write_file(path: &Path, content: &str) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, content).unwrap();
}

/// Writes an executable shell script with `body` to `path`.
pub fn write_script(path: &Path, body: &str) {
    write_file(path, &format!("#!/bin/sh\nset -e\n{body}\n"));
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
}

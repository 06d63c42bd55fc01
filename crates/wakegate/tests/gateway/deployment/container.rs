//! The Containerfile, and the recipe that starts a container.

use std::net::{SocketAddr, TcpStream};

use super::podman::{Podman, write_file, write_script};
use crate::docs::find_doc_example;
use crate::fixture::*;

const BASE_IMAGES: &str =
    "docker.io/library/rust:1-bookworm docker.io/library/debian:bookworm-slim";

/// Imports substitutes for [`BASE_IMAGES`]. Their `cargo` copies the binary under test, because a
/// release build takes minutes.
fn import_base_images(podman: &Podman) {
    podman.import_busybox_image(BASE_IMAGES, |root| {
        podman.run_script(&format!(
            "cp {PROGRAM} {0}/prebuilt
             cp --parents --dereference $(ldd {PROGRAM} | grep -o '/[^ ]*') {0}",
            root.display()
        ));
        write_file(&root.join("etc/ssl/certs/ca-certificates.crt"), "");
        write_script(
            &root.join("bin/cargo"),
            "ls Cargo.toml Cargo.lock crates/wakegate/src/main.rs crates/wakegate-limit/src/lib.rs
             mkdir -p target/release && mv /prebuilt target/release/wakegate",
        );
    });
}

#[test]
#[ignore = "needs podman, as root"]
fn image_serves_reaps_orphans_reloads_and_stops_gracefully() {
    let podman = Podman::new();
    import_base_images(&podman);
    let address = SocketAddr::from(([127, 0, 0, 1], find_free_port()));
    let config_directory = podman.directory.get_path("etc");
    let write_config = |route: &str| {
        let config = format!(
            "listen = '{address}'\n[[function]]\nname = 'app'\nroutes = '{route}'\nstrip_prefix = true\n\
             command = ['httpd', '-f', '-p', '127.0.0.1:{{port}}']"
        );
        write_file(&config_directory.join("wakegate.toml"), &config);
    };
    write_config("/first");
    write_file(&config_directory.join("index.html"), "hello");
    let script = find_doc_example("deployment.md", "# Build and run the image");
    let volume = format!("--volume {}:", config_directory.display());
    podman.run_script(&script.replace("--volume /etc/wakegate:", &volume));

    wait_until("the gateway to listen", || TcpStream::connect(address).is_ok());
    let send_get = |request_line| Connection::open(address, 1).send_request(request_line, &[], b"");
    assert_eq!(send_get("GET /first/").get_text(), "hello");
    let status = podman.run_script("podman exec wakegate cat /proc/1/status");
    assert!(status.starts_with("Name:\twakegate") && status.contains("Uid:\t65534"), "{status}");

    // The shell exits first, so PID 1 inherits `sleep`. A zombie would keep its /proc entry.
    let orphan_pid = podman.run_script("podman exec wakegate sh -c 'sleep 0.2 >&- 2>&- & echo $!'");
    wait_until("the orphan to be reaped", || {
        !podman.run_script("podman exec wakegate ls /proc").lines().any(|name| name == orphan_pid)
    });

    write_config("/second");
    podman.run_script("podman kill --signal HUP wakegate");
    wait_until("the reload", || send_get("GET /second/").status == 200);

    podman.run_script("podman stop wakegate");
    assert_eq!(podman.run_script("podman inspect --format '{{.State.ExitCode}}' wakegate"), "0");
}

#[test]
#[ignore = "needs podman, as root"]
fn container_recipe_starts_and_stops_its_container() {
    let podman = Podman::new();
    podman.import_busybox_image("wiki", |root| write_file(&root.join("index.html"), "wiki"));
    let address = format!("127.0.0.1:{}", find_free_port());
    podman.run_script(&format!(
        "podman create --name wiki --network host --stop-signal KILL wiki httpd -f -p {address}"
    ));
    let recipe =
        find_doc_example("recipes.md", "# A container").replace("127.0.0.1:3000", &address);
    let config = recipe + "idle_timeout = '300ms'";
    let gateway = Gateway::start_in(&TestDirectory::new(), &config, |command| {
        command.env("PATH", podman.get_search_path());
    });
    for _ in 0..2 {
        assert_eq!(gateway.send_request("GET /", &["Host: wiki.example.com"]).get_text(), "wiki");
        gateway.wait_for_state("wiki", "asleep");
        assert_eq!(podman.run_script("podman inspect --format '{{.State.Running}}' wiki"), "false");
    }
}

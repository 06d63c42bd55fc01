//! The notebook server recipe, with a real Jupyter server and kernel.

use std::net::TcpStream;
use std::time::Duration;

use serde_json::json;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{self, WebSocket};

use super::*;
use crate::docs::find_doc_example;

/// The server and a kernel can take over a minute to boot on a loaded machine.
const BOOT_TIMEOUT: Duration = Duration::from_secs(180);
const HEADERS: [&str; 2] = ["Host: notebook.example.com", "Authorization: token test-token"];
const COMPUTING_CELL: &str = "import os\nopen('events', 'a').write(f'kernel app {os.getpid()}\\n')\nwhile not os.path.exists('release'): pass";

/// Starts the recipe with short timeouts. Debian has no JupyterLab, so this runs its server alone,
/// unless the variable `JUPYTER_LAB` is the path of `jupyter-lab`.
fn start_notebook_gateway() -> Gateway {
    let program = std::env::var("JUPYTER_LAB").unwrap_or("jupyter-server".into());
    let config = find_doc_example("recipes.md", "# A notebook server")
        .replace(r#""jupyter", "lab""#, &format!("{program:?}, '--allow-root'"))
        .replace(r#"wake_on = "browser""#, "")
        .replace(
            r#"idle_timeout = "30m""#,
            "idle_timeout = '5s'\nstop_grace = '3s'\nbusy_cpu = 0.04",
        );
    let directory = TestDirectory::new();
    Gateway::start_in(&directory, &config, |command| {
        command.env("JUPYTER_TOKEN", "test-token").env("HOME", directory.get_root());
    })
}

/// Starts a kernel, and returns its WebSocket.
fn open_kernel(gateway: &Gateway) -> WebSocket<TcpStream> {
    let mut connection = gateway.connect();
    connection.get_stream().set_read_timeout(Some(BOOT_TIMEOUT)).unwrap();
    let response = connection.send_request("POST /api/kernels", &HEADERS, b"{}");
    assert_eq!(response.status, 201, "{}", response.get_text());
    let kernel_id = response.parse_json()["id"].as_str().unwrap().to_owned();
    let url =
        format!("ws://notebook.example.com/api/kernels/{kernel_id}/channels?token=test-token");
    let stream = TcpStream::connect(gateway.address).unwrap();
    stream.set_read_timeout(Some(BOOT_TIMEOUT)).unwrap();
    // The kernel's boot must not use up the idle timeout.
    let mut pending_request = gateway.connect();
    pending_request.send_head("POST /api/kernels", &[HEADERS[0], "Content-Length: 1"]);
    let (socket, _) = tungstenite::client(url.into_client_request().unwrap(), stream).unwrap();
    socket
}

/// Sends `code` to the kernel of `socket`, and returns the kernel's process id, which `code` records.
fn execute_cell(gateway: &Gateway, socket: &mut WebSocket<TcpStream>, code: &str) -> i32 {
    let message = json!({
        "channel": "shell",
        "header": { "msg_id": "1", "msg_type": "execute_request", "session": "1", "version": "5.3" },
        "parent_header": {},
        "metadata": {},
        "content": { "code": code, "silent": false },
    });
    socket.send(message.to_string().into()).unwrap();
    wait_until("the cell to run", || {
        assert_eq!(gateway.send_request("GET /api/status", &HEADERS).status, 200);
        sleep_for_millis(200);
        !gateway.get_event_pids("kernel").is_empty()
    });
    gateway.get_event_pids("kernel")[0]
}

#[test]
#[ignore = "needs jupyter-server and python3-ipykernel"]
fn cell_survives_its_tab_and_an_idle_kernel_is_stopped_despite_an_open_tab() {
    let gateway = start_notebook_gateway();
    let mut socket = open_kernel(&gateway);
    let kernel_pid = execute_cell(&gateway, &mut socket, COMPUTING_CELL);
    drop(socket);
    wait_for_busy_reason(&gateway, "busy_cpu");
    assert!(is_alive(kernel_pid));

    gateway.write("release", "");
    let _idle_socket = open_kernel(&gateway);
    assert_eq!(gateway.get_usage("slots", "tunnels"), 1);
    wait_until("the stop", || get_function_status(&gateway)["state"] != "awake");
    gateway.wait_for_state("notebook", "asleep");
    assert!(!is_alive(kernel_pid));
    let reconnect_headers = [HEADERS[0], "Connection: upgrade", "Upgrade: websocket"];
    let response = gateway.send_request("GET /api/events/subscribe", &reconnect_headers);
    assert_eq!(response.get_problem_type(), "asleep");
    assert_eq!(gateway.send_request("GET /api/kernels/1", &HEADERS).get_problem_type(), "asleep");
}

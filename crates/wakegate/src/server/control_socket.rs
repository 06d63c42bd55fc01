//! A Unix socket through which `wakegate reload` requests a reload and receives its outcome, which
//! a signal cannot report.
//!
//! The client sends the line `reload`. The server answers with a [`ReloadOutcome`] as JSON, and
//! closes the connection.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net as blocking;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use super::reload::{ReloadHandle, ReloadOutcome};

const RELOAD_REQUEST: &[u8] = b"reload\n";
const OWNER_ONLY_MODE: u32 = 0o600;
const BACKLOG: i32 = 16;
/// Connections are served one at a time, so a silent one delays the next by this long.
const SERVER_IO_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// Below systemd's default `TimeoutStartSec`, which also limits `ExecReload`.
const OUTCOME_TIMEOUT: Duration = Duration::from_secs(60);

/// The listening socket. Dropping it removes its file.
pub struct ControlSocket {
    listener: UnixListener,
    path: PathBuf,
}

impl ControlSocket {
    /// Listens at `path`, for the gateway's user and root only. Replaces a socket that a killed
    /// gateway has left there, but no other file.
    pub fn bind(path: &Path) -> anyhow::Result<Self> {
        let listener = bind_listener(path)
            .with_context(|| format!("cannot listen on the control socket {}", path.display()))?;
        Ok(Self { listener, path: path.into() })
    }

    /// Passes each request to `reload_handle`. Never returns.
    pub async fn serve_requests(self, reload_handle: ReloadHandle) {
        loop {
            let Ok((stream, _)) = self.listener.accept().await else {
                sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            // An error affects only that client, and a reload logs its own outcome.
            let _ = serve_connection(stream, &reload_handle).await;
        }
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Makes the gateway that listens at `path` reload, and blocks until it has finished.
pub fn send_reload_request(path: &Path) -> anyhow::Result<ReloadOutcome> {
    let mut stream = blocking::UnixStream::connect(path)
        .with_context(|| format!("cannot connect to the control socket {}", path.display()))?;
    stream.set_read_timeout(Some(OUTCOME_TIMEOUT))?;
    let response = stream.write_all(RELOAD_REQUEST).and_then(|()| io::read_to_string(stream));
    // The cause is not chained, because the CLI treats a broken pipe as success.
    response.ok().and_then(|response| serde_json::from_str(&response).ok()).with_context(|| {
        format!("the gateway exited, or did not finish the reload within {OUTCOME_TIMEOUT:?}")
    })
}

fn bind_listener(path: &Path) -> io::Result<UnixListener> {
    if is_stale_socket(path) {
        fs::remove_file(path)?;
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.bind(&SockAddr::unix(path)?)?;
    // Before `listen`, so that no other user can connect in between.
    fs::set_permissions(path, Permissions::from_mode(OWNER_ONLY_MODE))?;
    socket.listen(BACKLOG)?;
    socket.set_nonblocking(true)?;
    UnixListener::from_std(socket.into())
}

/// Whether `path` is a socket on which no process listens.
fn is_stale_socket(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket())
        && blocking::UnixStream::connect(path)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

async fn serve_connection(mut stream: UnixStream, reload_handle: &ReloadHandle) -> io::Result<()> {
    let mut request = [0; RELOAD_REQUEST.len()];
    timeout(SERVER_IO_TIMEOUT, stream.read_exact(&mut request)).await??;
    if request == RELOAD_REQUEST
        && let Some(outcome) = reload_handle.reload_and_wait().await
    {
        timeout(SERVER_IO_TIMEOUT, stream.write_all(&serde_json::to_vec(&outcome)?)).await??;
    }
    Ok(())
}

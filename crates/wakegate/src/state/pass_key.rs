//! Where the key that signs wake passes comes from.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};

use crate::config::Config;
use crate::store::Store;
use crate::wake_pass::{PassSigner, SigningKey};

const MIN_SECRET_BYTES: usize = 16;

/// The signer for `config`. It has the key in `wakes.secret_file` if that is set. Otherwise it is
/// `generated_signer`, whose key is saved beside `state_file` and shared through `store`.
pub async fn load_pass_signer(
    config: &Config,
    generated_signer: &Arc<PassSigner>,
    store: Option<&Store>,
) -> anyhow::Result<Arc<PassSigner>> {
    if !config.uses_wake_passes() {
        return Ok(generated_signer.clone());
    }
    if let Some(path) = &config.wakes.secret_file {
        let key = read_or_create_key_file(path.clone(), SigningKey::generate()).await?;
        return Ok(Arc::new(PassSigner::new(key)));
    }
    if let Some(store) = store {
        synchronize_pass_key(generated_signer, store).await;
    } else if let Some(state_file) = &config.state_file {
        let mut path = state_file.clone().into_os_string();
        path.push(".secret");
        // Without the file, visitors only need a new pass after a restart.
        match read_or_create_key_file(path.into(), generated_signer.get_current_key()).await {
            Ok(key) => generated_signer.rotate_key(key),
            Err(error) => tracing::warn!("{error:#}"),
        }
    }
    Ok(generated_signer.clone())
}

/// Gives `signer` the key in `store`, or publishes its key if the store has none.
pub async fn synchronize_pass_key(signer: &PassSigner, store: &Store) {
    if let Some(secret) = store.get_or_set_pass_key(signer.get_current_key().get_secret()).await {
        signer.rotate_key(SigningKey::new(secret));
    }
}

/// Reads the key in `path`. If the file does not exist, creates it with `new_key`.
async fn read_or_create_key_file(path: PathBuf, new_key: SigningKey) -> anyhow::Result<SigningKey> {
    let description = format!("cannot use the signing key file {}", path.display());
    let read_key = move || {
        if !path.exists() {
            create_key_file(&path, &new_key)?;
        }
        read_key_file(&path)
    };
    tokio::task::spawn_blocking(read_key).await?.context(description)
}

/// Reads the key in the existing file `path`.
pub fn read_key_file(path: &Path) -> anyhow::Result<SigningKey> {
    // The file may be binary, and an editor may have added a BOM or a line ending.
    let bytes = std::fs::read(path)?;
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
    ensure!(
        bytes.len() >= MIN_SECRET_BYTES,
        "expected at least {MIN_SECRET_BYTES} bytes, got {}",
        bytes.len()
    );
    Ok(SigningKey::new(bytes.escape_ascii().to_string().into()))
}

/// Atomically creates `path`, readable only by its owner, unless another process does so first.
fn create_key_file(path: &Path, key: &SigningKey) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
    writeln!(file, "{}", key.get_secret().expose())?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Ok(_) => tracing::info!("generated a signing key for wake passes in {}", path.display()),
        Err(error) if error.error.kind() == io::ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error.error),
    }
    Ok(())
}

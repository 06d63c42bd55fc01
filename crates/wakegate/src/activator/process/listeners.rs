//! Finds the local processes that listen on an upstream address.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, getpid};

use super::table::ProcessTable;
use crate::config::UpstreamAddress;

/// `TCP_LISTEN` in the `st` column of `/proc/net/tcp`.
const TCP_LISTEN_STATE: &str = "0A";

/// Returns the processes that have a listening socket for `address`, if that is on this host and
/// their descriptors are readable. Omits systemd and the gateway's ancestors, whose descendants
/// are unrelated to the address. Blocks while it reads every descriptor table.
pub fn find_listening_processes(address: &UpstreamAddress) -> Vec<Pid> {
    let socket_links = match address {
        UpstreamAddress::Unix(path) => find_unix_sockets(path),
        UpstreamAddress::Tcp { host, port, .. } if is_loopback_host(host) => {
            find_tcp_sockets(*port)
        }
        UpstreamAddress::Tcp { .. } => Vec::new(),
    };
    if socket_links.is_empty() {
        return Vec::new();
    }
    let table = ProcessTable::read();
    let candidates = table.entries.iter().filter(|entry| !entry.is_service_manager);
    candidates
        .map(|entry| entry.id)
        .filter(|&id| has_descriptor(id, &socket_links))
        .filter(|&id| id != getpid() && !table.find_descendants(id).contains(&getpid()))
        .collect()
}

fn is_loopback_host(host: &str) -> bool {
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => ip.is_loopback() || ip.is_unspecified(),
        Err(_) => host.eq_ignore_ascii_case("localhost"),
    }
}

/// The descriptor link targets of the sockets that listen on `port`.
fn find_tcp_sockets(port: u16) -> Vec<PathBuf> {
    let port_suffix = format!(":{port:04X}");
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    let mut links = Vec::new();
    for line in tables.iter().flatten().flat_map(|table| table.lines()) {
        let fields: Vec<_> = line.split_whitespace().collect();
        if let [_, local_address, _, TCP_LISTEN_STATE, _, _, _, _, _, inode, ..] = fields[..]
            && local_address.ends_with(&port_suffix)
        {
            links.push(format_socket_link(inode));
        }
    }
    links
}

/// The descriptor link targets of the sockets that are bound to `path`.
fn find_unix_sockets(path: &Path) -> Vec<PathBuf> {
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    let path_suffix = format!(" {}", path.display());
    String::from_utf8_lossy(&table)
        .lines()
        .filter_map(|line| line.strip_suffix(&path_suffix)?.split_whitespace().nth(6))
        .map(format_socket_link)
        .collect()
}

fn format_socket_link(inode: &str) -> PathBuf {
    format!("socket:[{inode}]").into()
}

/// Whether a descriptor of the process `id` has one of `link_targets`.
fn has_descriptor(id: Pid, link_targets: &[PathBuf]) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", id.as_raw_nonzero()));
    descriptors.into_iter().flatten().flatten().any(|descriptor| {
        fs::read_link(descriptor.path()).is_ok_and(|target| link_targets.contains(&target))
    })
}

//! Reads the ancestry, scheduling state and CPU time of processes from `/proc`.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use rustix::process::{Pid, getpid};

/// The unit of the times in `/proc/PID/stat`: `USER_HZ` is 100 on x86, Arm and RISC-V.
pub const CLOCK_TICK: Duration = Duration::from_millis(10);

/// The totals over the processes of one group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GroupUsage {
    /// User and system time, including that of reaped children.
    pub cpu_time: Duration,
    /// Whether a signal such as SIGSTOP has stopped any of the processes.
    pub has_stopped_process: bool,
}

/// Selects `roots`, the members of the group `group_id`, and all their descendants.
#[derive(Clone, Debug, Default)]
pub struct ProcessSelector {
    pub roots: Vec<Pid>,
    pub group_id: Option<Pid>,
}

/// The fields of one `/proc/PID/stat`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ProcessEntry {
    pub id: Pid,
    parent_id: Option<Pid>,
    group_id: Option<Pid>,
    cpu_time: Duration,
    is_stopped: bool,
    is_runnable: bool,
    /// Whether it is systemd, which holds the listening sockets of unrelated services.
    pub is_service_manager: bool,
}

/// A snapshot of all visible processes.
pub struct ProcessTable {
    pub(super) entries: Vec<ProcessEntry>,
}

impl ProcessTable {
    /// Blocks while it reads one file for each process. The table is empty if `/proc` is not
    /// mounted, or belongs to another PID namespace, in which the ids mean other processes.
    pub fn read() -> Self {
        let own_id = getpid().as_raw_nonzero().to_string();
        if !std::fs::read_link("/proc/self").is_ok_and(|target| target.as_os_str() == &*own_id) {
            return Self { entries: Vec::new() };
        }
        let mut entries = Vec::new();
        for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
            if entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit)
                && let Ok(stat) = std::fs::read(entry.path().join("stat"))
            {
                entries.extend(parse_stat(&String::from_utf8_lossy(&stat)));
            }
        }
        Self { entries }
    }

    /// The usage of the members of the group `group_id`.
    pub fn get_group_usage(&self, group_id: Pid) -> GroupUsage {
        let mut total = GroupUsage::default();
        for entry in self.entries.iter().filter(|entry| entry.group_id == Some(group_id)) {
            total.cpu_time += entry.cpu_time;
            total.has_stopped_process |= entry.is_stopped;
        }
        total
    }

    /// The CPU time of the processes that `selector` selects, and of their reaped children.
    pub fn get_cpu_time(&self, selector: &ProcessSelector) -> Duration {
        self.select_processes(selector).iter().map(|entry| entry.cpu_time).sum()
    }

    /// Whether the main thread of any process that `selector` selects is running or waiting for a core.
    pub fn has_runnable_process(&self, selector: &ProcessSelector) -> bool {
        self.select_processes(selector).iter().any(|entry| entry.is_runnable)
    }

    /// The descendants of the process `root`, without `root` itself.
    pub(super) fn find_descendants(&self, root: Pid) -> Vec<Pid> {
        let selected =
            self.select_processes(&ProcessSelector { roots: vec![root], group_id: None });
        selected.iter().map(|entry| entry.id).filter(|&id| id != root).collect()
    }

    fn select_processes(&self, selector: &ProcessSelector) -> Vec<&ProcessEntry> {
        let mut children_by_parent = HashMap::<_, Vec<_>>::new();
        let mut unvisited = Vec::new();
        for entry in &self.entries {
            children_by_parent.entry(entry.parent_id).or_default().push(entry);
            let is_member = selector.group_id.is_some() && entry.group_id == selector.group_id;
            if is_member || selector.roots.contains(&entry.id) {
                unvisited.push(entry);
            }
        }
        let mut visited_ids = HashSet::new();
        let mut selected = Vec::new();
        while let Some(entry) = unvisited.pop() {
            if visited_ids.insert(entry.id) {
                selected.push(entry);
                unvisited.extend(children_by_parent.remove(&Some(entry.id)).unwrap_or_default());
            }
        }
        selected
    }
}

fn parse_stat(stat: &str) -> Option<ProcessEntry> {
    // The command name is in parentheses, and can itself contain spaces and parentheses.
    let (id_and_name, fields) = stat.rsplit_once(") ")?;
    let (id, name) = id_and_name.split_once(" (")?;
    let mut fields = fields.split(' ');
    let state = fields.next()?;
    let parent_id = parse_pid(fields.next()?);
    let group_id = parse_pid(fields.next()?);
    let mut tick_count: u64 = 0;
    // Fields 14 to 17 in proc(5): utime, stime, cutime and cstime.
    for field in fields.skip(8).take(4) {
        tick_count += field.parse::<u64>().ok()?;
    }
    Some(ProcessEntry {
        id: parse_pid(id)?,
        parent_id,
        group_id,
        cpu_time: Duration::from_millis(tick_count * CLOCK_TICK.as_millis() as u64),
        is_stopped: state == "T",
        is_runnable: state == "R",
        is_service_manager: name == "systemd",
    })
}

/// Returns `None` for 0, and for the -1 of a process that is being reaped.
fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|&id| id > 0)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stat_is_parsed_after_the_last_parenthesis() {
        let stat = "70 (a) R (b) T 1 42 42 0 -1 4194304 90 0 0 0 100 20 3 4 20 0 1 0 5000";
        let table = ProcessTable { entries: Vec::from_iter(parse_stat(stat)) };
        let expected =
            GroupUsage { cpu_time: Duration::from_millis(1270), has_stopped_process: true };
        assert_eq!(table.get_group_usage(parse_pid("42").expect("valid id")), expected);
    }

    #[test]
    fn truncated_stat_is_rejected() {
        assert_eq!(parse_stat("70 (a) S 1"), None);
    }

    #[test]
    fn descendants_in_other_groups_are_selected_once() {
        let processes = [(10, 1, 10, 1), (11, 10, 10, 2), (12, 11, 12, 4), (13, 1, 13, 8)];
        let entries = processes.iter().filter_map(|(id, parent_id, group_id, tick_count)| {
            parse_stat(&format!(
                "{id} (a) S {parent_id} {group_id} 0 0 0 0 0 0 0 0 {tick_count} 0 0 0"
            ))
        });
        let table = ProcessTable { entries: entries.collect() };
        let selector =
            ProcessSelector { roots: Vec::from_iter(parse_pid("10")), group_id: parse_pid("10") };
        assert_eq!(table.get_cpu_time(&selector), 7 * CLOCK_TICK);
    }
}

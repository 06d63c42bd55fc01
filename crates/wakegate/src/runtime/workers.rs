//! Worker threads, each with a single-threaded runtime. A connection never changes its worker.

use std::cell::Cell;
use std::io;
use std::num::NonZeroUsize;

use tokio::runtime::{Builder, Handle};

thread_local! {
    /// The index of the worker that runs on this thread, or 0 on any other thread.
    static WORKER_INDEX: Cell<usize> = const { Cell::new(0) };
}

/// The runtimes of the worker threads, in index order.
pub struct Workers {
    handles: Vec<Handle>,
}

impl Workers {
    /// Starts `worker_count` threads, or one per core for `None`. They run until the process exits.
    pub fn start(worker_count: Option<usize>) -> io::Result<Self> {
        let worker_count = worker_count.unwrap_or_else(get_core_count);
        let handles = (0..worker_count).map(spawn_worker).collect::<io::Result<_>>()?;
        Ok(Self { handles })
    }

    /// Returns one runtime handle per worker, in index order.
    pub fn get_handles(&self) -> Vec<Handle> {
        self.handles.clone()
    }
}

/// Returns the index of the worker that runs on this thread, or 0 on any other thread.
pub fn get_worker_index() -> usize {
    WORKER_INDEX.get()
}

fn get_core_count() -> usize {
    std::thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

fn spawn_worker(index: usize) -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
        WORKER_INDEX.set(index);
        runtime.block_on(std::future::pending::<()>());
    })?;
    Ok(handle)
}

/// One `T` per worker, so that workers do not contend for it.
pub struct PerWorker<T> {
    /// Never empty.
    items: Box<[T]>,
}

impl<T> PerWorker<T> {
    /// Calls `create_item` once per worker. A `worker_count` of 0 is treated as 1.
    pub fn new(worker_count: usize, create_item: impl FnMut() -> T) -> Self {
        Self { items: std::iter::repeat_with(create_item).take(worker_count.max(1)).collect() }
    }

    /// Returns the current worker's item. A thread that has no item of its own gets the first.
    #[inline]
    pub fn get_local(&self) -> &T {
        self.items.get(WORKER_INDEX.get()).unwrap_or_else(|| &self.items[0])
    }

    /// Iterates over the items of all workers, in index order.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.items.iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the item that each of `worker_count` workers gets from `items`.
    async fn collect_local_items(worker_count: usize, items: &[u8]) -> Vec<u8> {
        let mut local_items = Vec::new();
        for handle in Workers::start(Some(worker_count)).unwrap().get_handles() {
            let per_worker = PerWorker { items: items.into() };
            local_items.push(handle.spawn(async move { *per_worker.get_local() }).await.unwrap());
        }
        local_items
    }

    #[tokio::test]
    async fn each_worker_gets_the_item_at_its_index() {
        assert_eq!(collect_local_items(3, &[10, 11, 12]).await, [10, 11, 12]);
    }

    #[tokio::test]
    async fn worker_without_an_item_gets_the_first() {
        assert_eq!(collect_local_items(3, &[10, 11]).await, [10, 11, 10]);
    }

    #[test]
    fn non_worker_thread_gets_the_first_item() {
        assert_eq!(*PerWorker { items: [10, 11].into() }.get_local(), 10);
    }

    #[test]
    fn zero_worker_count_creates_one_item() {
        assert_eq!(*PerWorker::new(0, || 10).get_local(), 10);
    }
}

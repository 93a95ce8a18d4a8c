//! The pool of KV cache pages, and the prefix cache over it.

use std::collections::{BTreeMap, HashMap};

use crate::types::Digest;

pub type PageId = u32;

/// A hash of all that a page's contents depend on, and the cache group whose page is meant.
pub type PageKey = (Digest, usize);

#[derive(Default)]
struct Page {
    ref_count: usize,
    key: Option<PageKey>,
    /// Its entry in `evictable`, while nothing refers to it.
    released: u64,
}

pub struct PagePool {
    capacity: usize,
    /// Only those ever handed out, so that the shard touches no more memory than it has needed.
    pages: Vec<Page>,
    /// Unreferenced, and not in the prefix cache.
    free: Vec<PageId>,
    /// Unreferenced but still in the prefix cache, least recently used first.
    evictable: BTreeMap<u64, PageId>,
    cached: HashMap<PageKey, PageId>,
    clock: u64,
}

impl PagePool {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            pages: Vec::new(),
            free: Vec::new(),
            evictable: BTreeMap::new(),
            cached: HashMap::new(),
            clock: 0,
        }
    }

    pub fn held(&self) -> usize {
        self.pages.len() - self.free.len() - self.evictable.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.held()
    }

    /// A page to write to. Cached pages are given up last.
    pub fn allocate(&mut self) -> Option<PageId> {
        let id = match self.free.pop() {
            Some(id) => id,
            None if self.pages.len() < self.capacity => {
                self.pages.push(Page::default());
                (self.pages.len() - 1) as PageId
            }
            None => self.evictable.pop_first()?.1,
        };
        let page = &mut self.pages[id as usize];
        page.ref_count = 1;
        if let Some(key) = page.key.take() {
            self.cached.remove(&key);
        }
        Some(id)
    }

    pub fn find(&self, key: &PageKey) -> Option<PageId> {
        self.cached.get(key).copied()
    }

    pub fn is_evictable(&self, id: PageId) -> bool {
        self.pages[id as usize].ref_count == 0
    }

    /// Takes a reference to a page that `find` gave.
    pub fn acquire(&mut self, id: PageId) {
        let page = &mut self.pages[id as usize];
        if page.ref_count == 0 {
            self.evictable.remove(&page.released);
        }
        page.ref_count += 1;
    }

    /// Adds a full page to the prefix cache, unless that has one with this key.
    pub fn cache_page(&mut self, id: PageId, key: PageKey) {
        if *self.cached.entry(key).or_insert(id) == id {
            self.pages[id as usize].key = Some(key);
        }
    }

    pub fn release(&mut self, id: PageId) {
        let page = &mut self.pages[id as usize];
        page.ref_count -= 1;
        match (page.ref_count, page.key) {
            (0, Some(_)) => {
                self.clock += 1;
                page.released = self.clock;
                self.evictable.insert(self.clock, id);
            }
            (0, None) => self.free.push(id),
            _ => {}
        }
    }
}

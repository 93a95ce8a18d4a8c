//! The pool of cache pages, and the prefix cache over it.

use std::collections::{BTreeMap, HashMap};

use crate::types::Digest;

pub type PageId = u32;

/// A hash of all that a page's contents depend on, and the cache group whose page is meant.
pub type Key = (Digest, usize);

#[derive(Default)]
struct Page {
    holders: usize,
    key: Option<Key>,
    /// Its entry in `idle`, while it has no holder.
    released: u64,
}

pub struct Pages {
    capacity: usize,
    /// Only those ever handed out, so that the shard touches no more memory than it has needed.
    pages: Vec<Page>,
    /// Without a holder or contents worth keeping.
    blank: Vec<PageId>,
    /// Without a holder but still cached, oldest first.
    idle: BTreeMap<u64, PageId>,
    cached: HashMap<Key, PageId>,
    clock: u64,
}

impl Pages {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, pages: Vec::new(), blank: Vec::new(), idle: BTreeMap::new(), cached: HashMap::new(), clock: 0 }
    }

    pub fn held(&self) -> usize {
        self.pages.len() - self.blank.len() - self.idle.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.held()
    }

    /// A page to write to. Cached pages are given up last.
    pub fn allocate(&mut self) -> Option<PageId> {
        let id = match self.blank.pop() {
            Some(id) => id,
            None if self.pages.len() < self.capacity => {
                self.pages.push(Page::default());
                (self.pages.len() - 1) as PageId
            }
            None => self.idle.pop_first()?.1,
        };
        let page = &mut self.pages[id as usize];
        page.holders = 1;
        if let Some(key) = page.key.take() {
            self.cached.remove(&key);
        }
        Some(id)
    }

    pub fn find(&self, key: &Key) -> Option<PageId> {
        self.cached.get(key).copied()
    }

    pub fn is_idle(&self, id: PageId) -> bool {
        self.pages[id as usize].holders == 0
    }

    /// Becomes a holder of a page that `find` gave.
    pub fn share(&mut self, id: PageId) {
        let page = &mut self.pages[id as usize];
        if page.holders == 0 {
            self.idle.remove(&page.released);
        }
        page.holders += 1;
    }

    /// Offers a full page to others, unless they already have one like it.
    pub fn publish(&mut self, id: PageId, key: Key) {
        if *self.cached.entry(key).or_insert(id) == id {
            self.pages[id as usize].key = Some(key);
        }
    }

    pub fn release(&mut self, id: PageId) {
        let page = &mut self.pages[id as usize];
        page.holders -= 1;
        match (page.holders, page.key) {
            (0, Some(_)) => {
                self.clock += 1;
                page.released = self.clock;
                self.idle.insert(self.clock, id);
            }
            (0, None) => self.blank.push(id),
            _ => {}
        }
    }
}

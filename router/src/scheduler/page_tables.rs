//! One sequence's page tables: a table for each cache group, all of the same length.

use super::page_pool::{PageId, PagePool};
use crate::types::proto::CacheLayout;
use crate::types::{Digest, proto};

/// Stands for a page that has left its window. The shard never reads it.
const NULL_PAGE: PageId = 0;

struct PageTable {
    window: Option<usize>,
    pages: Vec<PageId>,
    /// The pages before this one are not held.
    first_held: usize,
}

impl PageTable {
    /// The first page that the token at `position` reads.
    fn first_read(&self, position: usize, page_tokens: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / page_tokens)
    }
}

pub struct PageTables {
    page_tokens: usize,
    /// None for a model of recurrent layers alone.
    tables: Vec<PageTable>,
    len: usize,
    /// Of the tables: what the shard has been sent, and what has been added to the prefix cache.
    sent: usize,
    cached: usize,
}

impl PageTables {
    /// Tables for the longest run of `page_hashes` that can be continued: for which each group has all the pages
    /// that the next token reads, and whose length in tokens `may_end` it. They hold nothing until `acquire`.
    pub fn find_prefix(
        layout: &CacheLayout,
        page_hashes: &[Digest],
        may_end: impl Fn(usize) -> bool,
        pool: &PagePool,
    ) -> Self {
        let page_tokens = layout.page_tokens as usize;
        let empty =
            |window: Option<u32>| PageTable { window: window.map(|w| w as usize), pages: Vec::new(), first_held: 0 };
        let mut tables: Vec<PageTable> = layout.groups.iter().map(|group| empty(group.window)).collect();

        let mut length = 0;
        let mut cached_from = vec![0; tables.len()];
        for (index, &digest) in page_hashes.iter().enumerate() {
            let mut usable = may_end((index + 1) * page_tokens);
            for (group, table) in tables.iter_mut().enumerate() {
                let found = pool.find(&(digest, group));
                table.pages.push(found.unwrap_or(NULL_PAGE));
                if found.is_none() {
                    cached_from[group] = index + 1;
                }
                usable &= cached_from[group] <= table.first_read((index + 1) * page_tokens, page_tokens);
            }
            if usable {
                length = index + 1;
            }
        }
        for table in &mut tables {
            table.pages.truncate(length);
            table.first_held = table.first_read(length * page_tokens, page_tokens);
        }
        Self { page_tokens, tables, len: length, sent: 0, cached: length }
    }

    /// The tokens that the tables have room for.
    pub fn capacity(&self) -> usize {
        self.len * self.page_tokens
    }

    pub fn held(&self) -> impl Iterator<Item = PageId> {
        self.tables.iter().flat_map(|table| &table.pages[table.first_held..]).copied()
    }

    pub fn acquire(&self, pool: &mut PagePool) {
        self.held().for_each(|page| pool.acquire(page));
    }

    /// Gives back the pages that no token from `position` on reads.
    pub fn free_outside_window(&mut self, position: usize, pool: &mut PagePool) {
        for table in &mut self.tables {
            while table.first_held < table.first_read(position, self.page_tokens) {
                pool.release(table.pages[table.first_held]);
                table.first_held += 1;
            }
        }
    }

    /// Makes room for `tokens` in all, or takes nothing.
    pub fn grow(&mut self, tokens: usize, pool: &mut PagePool) -> bool {
        let more = tokens.div_ceil(self.page_tokens).saturating_sub(self.len);
        if more * self.tables.len() > pool.available() {
            return false;
        }
        for table in &mut self.tables {
            table.pages.extend((0..more).map_while(|_| pool.allocate()));
        }
        self.len += more;
        true
    }

    /// The entries that the shard has yet to learn.
    pub fn take_unsent(&mut self) -> Vec<proto::PageIds> {
        let from = std::mem::replace(&mut self.sent, self.len);
        let tables = self.tables.iter().filter(|_| from < self.sent);
        tables.map(|table| proto::PageIds { ids: table.pages[from..].to_vec() }).collect()
    }

    /// Adds the leading pages, one for each of `page_hashes`, to the prefix cache.
    pub fn cache_full_pages(&mut self, page_hashes: &[Digest], pool: &mut PagePool) {
        for (index, &digest) in page_hashes.iter().enumerate().skip(self.cached) {
            for (group, table) in self.tables.iter().enumerate().filter(|(_, table)| index >= table.first_held) {
                pool.cache_page(table.pages[index], (digest, group));
            }
            self.cached = index + 1;
        }
    }

    /// From the end, so that a prefix's tail is evicted before its head.
    pub fn release(self, pool: &mut PagePool) {
        for index in (0..self.len).rev() {
            for table in self.tables.iter().filter(|table| index >= table.first_held) {
                pool.release(table.pages[index]);
            }
        }
    }
}

//! Passes over a whole dataset: batches that read ahead, and a scan that tidies up behind.

use std::collections::VecDeque;
use std::ops::Range;

use super::remote::ReadAhead;
use super::{Batch, Dataset, Order};
use crate::error::{Result, bail};

/// How many batches have been asked of the disk, beyond the one being handed out.
const BATCHES_AHEAD: usize = 3;

/// How much a scan reads between releases.
const RELEASE_BYTES: usize = 4 << 20;

impl Dataset {
    /// Copies out the rows of `order`, `size` at a time. The last batch may be smaller.
    ///
    /// The disk reads the next few batches while the caller works on this one. No thread is kept.
    /// Remote rows are fetched a window at a time, if the order is in sequence or
    /// [in blocks](Order::shuffled_in_blocks).
    pub fn batches(&self, order: Order, size: usize) -> Result<Batches> {
        expect_size(size)?;
        let (planned, ahead) = Default::default();
        Ok(Batches { dataset: self.clone(), order, size, skipped: 0, planned, ahead })
    }

    /// Gives all the rows in order, `size` at a time, and releases their pages once it has moved
    /// on, so that the process does not grow. Batches that are kept stay valid.
    ///
    /// A batch of a mapped dataset is copied only where it spans parts or its windows overlap.
    pub fn scan(&self, size: usize) -> Result<Scan> {
        expect_size(size)?;
        let passed = vec![None; self.table.columns.len()];
        let ahead = ReadAhead::default();
        Ok(Scan { dataset: self.clone(), size, unreleased: 0..0, passed, passed_bytes: 0, ahead })
    }
}

fn expect_size(size: usize) -> Result<()> {
    if size == 0 {
        bail!(InvalidInput, "a batch must have at least one row");
    }
    Ok(())
}

/// The iterator that [`Dataset::batches`] makes.
#[derive(Debug)]
#[must_use]
pub struct Batches {
    dataset: Dataset,
    order: Order,
    size: usize,
    /// The rows after each batch that are other workers'.
    skipped: usize,
    /// Each batch's rows, and whether their values have been asked for.
    planned: VecDeque<(Vec<usize>, bool)>,
    ahead: ReadAhead,
}

impl Batches {
    /// Keeps every `workers`th batch, starting with the one at `worker`. Taking from each worker in
    /// turn gives the batches that one alone would, so a position holds for any number of them.
    pub fn split(mut self, worker: usize, workers: usize) -> Result<Self> {
        if worker >= workers {
            bail!(OutOfBounds, "there is no worker {worker} among {workers}");
        }
        if !self.planned.is_empty() || self.ahead.has_begun() {
            bail!(InvalidInput, "batches must be split before any is taken");
        }
        let period = self.size.saturating_add(self.skipped);
        self.order = self.order.resume(period.saturating_mul(worker));
        self.skipped = period.saturating_mul(workers) - self.size;
        Ok(self)
    }

    fn take_rows(&mut self) -> Vec<usize> {
        let rows = self.order.by_ref().take(self.size).collect();
        self.order = self.order.clone().resume(self.skipped);
        rows
    }

    fn next_remote(&mut self) -> Result<Batch> {
        let fetched = self.ahead.fetch(&self.dataset.table, &self.order, self.size);
        let rows = self.take_rows();
        fetched.and_then(|_kept_meanwhile| self.dataset.gather(&rows))
    }
}

impl Iterator for Batches {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        if self.dataset.is_remote() {
            return (self.order.len() > 0).then(|| self.next_remote());
        }
        // Any error in reading ahead comes up again when its batch is read.
        while self.planned.len() <= BATCHES_AHEAD && self.order.len() > 0 {
            let (rows, table) = (self.take_rows(), &self.dataset.table);
            let _only_a_hint = table.check_rows(&rows).and_then(|()| table.prefetch_indexes(&rows));
            self.planned.push_back((rows, false));
        }
        // The last batch waits a turn, in which its offsets arrive.
        for (rows, is_requested) in self.planned.iter_mut().take(BATCHES_AHEAD) {
            if !std::mem::replace(is_requested, true) {
                let _only_a_hint = self.dataset.prefetch(rows);
            }
        }
        self.planned.pop_front().map(|(rows, _)| self.dataset.batch(&rows))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let unplanned = self.order.len().div_ceil(self.size.saturating_add(self.skipped));
        (self.planned.len() + unplanned, Some(self.planned.len() + unplanned))
    }
}

impl ExactSizeIterator for Batches {}

/// The iterator that [`Dataset::scan`] makes.
#[derive(Debug)]
#[must_use]
pub struct Scan {
    dataset: Dataset,
    size: usize,
    /// The rows that have been handed out since the last release.
    unreleased: Range<usize>,
    /// By column, a range that covers their items.
    passed: Vec<Option<Range<usize>>>,
    passed_bytes: usize,
    ahead: ReadAhead,
}

impl Scan {
    fn read(&mut self, indices: Vec<usize>) -> Result<Batch> {
        let table = &self.dataset.table;
        let rest = Order::sequential(table.len).resume(indices[0]);
        let _fetched = self.ahead.fetch(table, &rest, indices.len())?;
        let columns = table.map_columns(|column| {
            let (values, ranges) = (&table.columns[column].values, table.items(column, &indices)?);
            for items in &ranges {
                let passed = self.passed[column].get_or_insert(items.clone());
                *passed = passed.start.min(items.start)..passed.end.max(items.end);
            }
            let items = values.alias_or_copy(&ranges)?;
            self.passed_bytes =
                self.passed_bytes.saturating_add(items.byte_len().max(8 * ranges.len()));
            table.as_rows(column, items, &ranges)
        })?;
        Ok(Batch { schema: table.schema.clone(), indices, columns })
    }

    fn release(&mut self) {
        let table = &self.dataset.table;
        for (column, passed) in table.columns.iter().zip(&mut self.passed) {
            let Some(items) = passed.take() else { continue };
            column.values.release(items);
            for (index, _) in column.indexes().filter(|_| table.windows.is_none()) {
                let Range { start, end } = self.unreleased;
                let [first, last] =
                    [start, end - 1].map(|row| index.range(table.row_starts.locate(row), 1));
                index.release(first.start..last.end);
            }
        }
        (self.unreleased.start, self.passed_bytes) = (self.unreleased.end, 0);
    }
}

impl Iterator for Scan {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        let start = self.unreleased.end;
        let end = start.saturating_add(self.size).min(self.dataset.len());
        if self.passed_bytes >= RELEASE_BYTES || start == end {
            self.release();
        }
        self.unreleased.end = end;
        (start < end).then(|| self.read((start..end).collect()))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let batches = (self.dataset.len() - self.unreleased.end).div_ceil(self.size);
        (batches, Some(batches))
    }
}

impl ExactSizeIterator for Scan {}

//! One version of a remote file, and the transfers that fetch its ranges.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tensorfile::{Error, ErrorKind, Result};
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use crate::failure::{Cause, Failure, Retry};
use crate::origin::{Body, Origin, Reply, Validators};
use crate::runtime::PerProcess;
use crate::session::{Meter, Session};

/// What the first GET asks for: enough for most headers.
pub(crate) const HEAD_LEN: u64 = 256 << 10;

/// A range is cut into requests whose length is a multiple of this, but for the last.
pub(crate) const SMALLEST_PIECE: u64 = 1 << 20;
pub(crate) const LARGEST_PIECE: u64 = 8 << 20;

/// An attempt that brings this many bytes before it breaks does not count against the retries.
const PROGRESS_BYTES: u64 = 16 << 10;

/// Takes the bytes of a transfer. It is called on the runtime's few threads, several at once, so it
/// may write to a file but should not wait for a disk or for another process.
///
/// It is dropped once the transfer has ended, however that came about.
pub(crate) trait Sink: Send + Sync + 'static {
    /// Takes bytes that were asked for. Each byte comes once, and those of a piece come in order.
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// Learns that all of one piece has been written.
    fn complete(&self, _piece: Range<u64>) -> Result<()> {
        Ok(())
    }
}

/// A remote file. Every byte that it gives is of the version that it opened. Clones are cheap.
#[derive(Clone)]
pub(crate) struct Object(Arc<Pinned>);

struct Pinned {
    session: Arc<Session>,
    origin: Box<dyn Origin>,
    len: u64,
    validators: Validators,
    head: Vec<u8>,
    ignores_ranges: AtomicBool,
    download: PerProcess<Mutex<Download>>,
}

impl Object {
    /// Makes one GET of the first `head_len` bytes, at least one, and pins the version it finds. The
    /// caller holds a connection.
    pub async fn open(
        session: Arc<Session>,
        origin: Box<dyn Origin>,
        head_len: u64,
        retry: Retry,
    ) -> Result<Self, Failure> {
        let first = || First::get(&session, &*origin, head_len.max(1));
        let First { len, validators, head, download } = retry.run(first).await?;
        let pinned = Pinned {
            session,
            origin,
            len,
            validators,
            head,
            ignores_ranges: AtomicBool::new(download.is_some()),
            download: PerProcess::new(),
        };
        *pinned.download.get().lock().await = download.unwrap_or_default();
        Ok(Self(Arc::new(pinned)))
    }

    pub fn len(&self) -> u64 {
        self.0.len
    }

    pub fn session(&self) -> &Arc<Session> {
        &self.0.session
    }

    /// The bytes of the first GET. A transfer takes them from here, with no request.
    pub fn head(&self) -> &[u8] {
        &self.0.head
    }

    /// Names the file and its version, with no secret. `None` if the server tells no versions apart.
    pub fn version(&self) -> Option<String> {
        let Pinned { origin, validators, len, .. } = &*self.0;
        let marks = match origin.content_hash() {
            Some(hash) => vec![hash],
            None => validators.etag.iter().chain(&validators.modified).map(|s| &**s).collect(),
        };
        (!marks.is_empty()).then(|| format!("{} {} {len}", origin.identity(), marks.join(" ")))
    }

    /// Streams exactly `ranges` into `sink`, lowest first, and waits. Those that touch are joined,
    /// and long ones are cut into pieces. After an error the sink may still be called briefly.
    pub fn transfer(&self, ranges: &[Range<u64>], sink: Arc<dyn Sink>) -> Result<()> {
        let ranges = merge(ranges.iter().cloned(), 0);
        if let Some(last) = ranges.last().filter(|last| last.end > self.len()) {
            let message = format!("bytes {last:?} lie outside a file of {} bytes", self.len());
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        let total = ranges.iter().map(|range| range.end - range.start).sum();
        let meter = Meter::new(self.session(), total);
        let pieces = split(ranges, total / self.session().options.connections as u64);
        let transfer = Arc::new(Transfer { file: Arc::clone(&self.0), sink, meter });
        self.session().block_on(transfer.run(pieces))
    }

    /// Streams one piece into `sink`, for a caller that holds a connection and has checked the range.
    pub async fn fetch_piece(&self, piece: Range<u64>, sink: Arc<dyn Sink>) -> Result<()> {
        let meter = Meter::new(self.session(), piece.end - piece.start);
        Transfer { file: Arc::clone(&self.0), sink, meter }.fetch(piece).await
    }
}

/// Sorts ranges, drops the empty ones, and joins those that are at most `gap` apart.
pub(crate) fn merge(ranges: impl IntoIterator<Item = Range<u64>>, gap: u64) -> Vec<Range<u64>> {
    let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let joins = next.start <= last.end.saturating_add(gap);
        if joins {
            last.end = last.end.max(next.end);
        }
        joins
    });
    ranges
}

/// Cuts ranges into pieces of about `share`, the bytes that there are for each connection.
fn split(ranges: Vec<Range<u64>>, share: u64) -> impl Iterator<Item = Range<u64>> {
    let step = share.clamp(1, LARGEST_PIECE).next_multiple_of(SMALLEST_PIECE);
    ranges.into_iter().flat_map(move |Range { start, end }| {
        (start..end).step_by(step as usize).map(move |at| at..end.min(at.saturating_add(step)))
    })
}

/// What the first GET found.
struct First {
    len: u64,
    validators: Validators,
    head: Vec<u8>,
    /// The rest of the reply, if the server ignored the range.
    download: Option<Download>,
}

impl First {
    async fn get(
        session: &Arc<Session>,
        origin: &dyn Origin,
        wanted: u64,
    ) -> Result<Self, Failure> {
        let timeout = session.options.timeout;
        let Reply { range, len, validators, mut body } = origin.get(0..wanted, None).await?;
        if let Some(range) = range {
            let len =
                len.ok_or_else(|| Failure::bad_reply("it does not give the file's length"))?;
            check_range(&(0..wanted.min(len)), &range)?;
            let mut head = Vec::new();
            let read = body.read_into(&mut head, range.end + 1, timeout).await;
            return match read.and_then(|()| check_end(head.len() as u64, range.end)) {
                Err(failure) if failure.cause != Cause::Broken || head.is_empty() => Err(failure),
                // What a broken body lacks is fetched when it is read, like any other range.
                _ => Ok(Self { len, validators, head, download: None }),
            };
        }
        let head = body.take(wanted, timeout).await?;
        if len == Some(head.len() as u64) {
            return Ok(Self { len: head.len() as u64, validators, head, download: None });
        }
        let mut download =
            Download { body: Some((body, head.len() as u64)), ..Download::default() };
        download.append(&head)?;
        if len.is_none() {
            // Only the end of the body tells the length.
            let meter = Meter::new(session, 0);
            while let Some(added) = download.pull(session).await? {
                meter.want(added);
                meter.advance(added);
            }
        }
        Ok(Self { len: len.unwrap_or(download.len), validators, head, download: Some(download) })
    }
}

/// A server may send less than was asked for, but nothing else.
fn check_range(asked: &Range<u64>, sent: &Range<u64>) -> Result<(), Failure> {
    if sent.start != asked.start || sent.end > asked.end || sent.is_empty() {
        let what = format!("bytes {asked:?} were asked for, and its range is {sent:?}");
        return Err(Failure::bad_reply(what));
    }
    Ok(())
}

fn check_end(reached: u64, end: u64) -> Result<(), Failure> {
    if reached > end {
        return Err(Failure::bad_reply("its body is longer than its range"));
    }
    if reached < end {
        let message = format!("the reply ended {} bytes early", end - reached);
        return Err(Failure::new(Cause::Broken, message));
    }
    Ok(())
}

impl Pinned {
    /// Asks for `range`, and checks that the reply is of this version.
    async fn get(&self, range: Range<u64>) -> Result<Reply, Failure> {
        let reply = self.origin.get(range.clone(), Some(&self.validators)).await;
        let reply = reply.map_err(|failure| match failure.status() {
            Some(412 | 416) => Failure::changed(failure),
            _ if failure.is_not_found() => Failure::changed(failure),
            _ => failure,
        })?;
        self.validators.check(&reply.validators)?;
        if let Some(len) = reply.len.filter(|&len| len != self.len) {
            return Err(Failure::changed(format_args!("it had {} bytes and has {len}", self.len)));
        }
        if let Some(sent) = &reply.range {
            check_range(&range, sent)?;
        }
        Ok(reply)
    }
}

struct Transfer {
    file: Arc<Pinned>,
    sink: Arc<dyn Sink>,
    meter: Meter,
}

/// Why an attempt stopped short.
enum Stop {
    Request(Failure),
    Local(Error),
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Request(failure)
    }
}

impl Transfer {
    /// A transfer waits for one connection at a time, so transfers take turns, and a small read is
    /// not stuck behind a large one.
    async fn run(self: Arc<Self>, pieces: impl Iterator<Item = Range<u64>>) -> Result<()> {
        let panicked = |_| Err(Error::new(ErrorKind::Io, "a request's task panicked"));
        let mut running = JoinSet::new();
        for piece in pieces {
            let connection = self.file.session.connection().await;
            while let Some(ended) = running.try_join_next() {
                ended.unwrap_or_else(panicked)?;
            }
            let transfer = Arc::clone(&self);
            running.spawn(async move {
                let _connection = connection;
                transfer.fetch(piece).await
            });
        }
        while let Some(ended) = running.join_next().await {
            ended.unwrap_or_else(panicked)?;
        }
        Ok(())
    }

    async fn fetch(&self, piece: Range<u64>) -> Result<()> {
        let (head, mut rest) = (&self.file.head, piece.clone());
        if rest.start < head.len() as u64 {
            let end = rest.end.min(head.len() as u64);
            self.deliver(&head[rest.start as usize..end as usize], &mut rest)?;
        }
        let mut retry = self.file.session.retry();
        while !rest.is_empty() {
            if self.file.ignores_ranges.load(Relaxed) {
                self.read_download(&mut rest, &mut retry).await?;
                break;
            }
            let start = rest.start;
            match self.attempt(&mut rest).await {
                Ok(()) => {}
                Err(Stop::Local(error)) => return Err(error),
                Err(Stop::Request(failure)) => {
                    if rest.start - start >= PROGRESS_BYTES {
                        retry.reset();
                    }
                    retry.back_off(failure).await?;
                }
            }
        }
        self.sink.complete(piece)
    }

    /// Makes one request, and takes what it brings off the front of `rest`.
    async fn attempt(&self, rest: &mut Range<u64>) -> Result<(), Stop> {
        let Reply { range, mut body, .. } = self.file.get(rest.clone()).await?;
        let Some(Range { end, .. }) = range else {
            self.file.ignores_ranges.store(true, Relaxed);
            self.file.download.get().lock().await.body.get_or_insert((body, 0));
            return Ok(());
        };
        while let Some(chunk) = body.next(self.file.session.options.timeout).await? {
            let reached = rest.start + chunk.len() as u64;
            check_end(reached.max(end), end)?;
            self.deliver(&chunk, rest).map_err(Stop::Local)?;
        }
        Ok(check_end(rest.start, end)?)
    }

    async fn read_download(&self, rest: &mut Range<u64>, retry: &mut Retry) -> Result<()> {
        let mut download = self.file.download.get().lock().await;
        while download.len < rest.end {
            let start = download.len;
            if let Err(failure) = download.extend(&self.file, rest.end).await {
                download.body = None;
                if download.len - start >= PROGRESS_BYTES {
                    retry.reset();
                }
                retry.back_off(failure).await?;
            }
        }
        let mut bytes = vec![0; (rest.end - rest.start) as usize];
        let file = download.file()?;
        file.seek(SeekFrom::Start(rest.start))?;
        file.read_exact(&mut bytes)?;
        self.deliver(&bytes, rest)
    }

    fn deliver(&self, bytes: &[u8], rest: &mut Range<u64>) -> Result<()> {
        self.sink.write(rest.start, bytes)?;
        self.meter.advance(bytes.len() as u64);
        rest.start += bytes.len() as u64;
        Ok(())
    }
}

/// The one download from a server that ignores ranges, in a temporary file that has no name. It
/// goes only as far as has been needed.
#[derive(Default)]
struct Download {
    file: Option<File>,
    len: u64,
    /// The reply that is being read, and how many bytes it has given.
    body: Option<(Body, u64)>,
}

impl Download {
    async fn extend(&mut self, file: &Pinned, end: u64) -> Result<(), Failure> {
        if self.body.is_none() {
            let reply = file.get(self.len..file.len).await?;
            self.body = Some((reply.body, reply.range.map_or(0, |range| range.start)));
        }
        while self.len < end && self.pull(&file.session).await?.is_some() {}
        check_end(self.len.min(end), end)
    }

    /// Takes the body's next bytes, and says how many of them were new. `None` at its end.
    async fn pull(&mut self, session: &Session) -> Result<Option<u64>, Failure> {
        let Some((body, position)) = &mut self.body else { return Ok(None) };
        let Some(chunk) = body.next(session.options.timeout).await? else { return Ok(None) };
        // A reply that replaces a broken one starts from the beginning again.
        let known = (self.len - *position).min(chunk.len() as u64);
        *position += chunk.len() as u64;
        self.append(&chunk[known as usize..])?;
        Ok(Some(chunk.len() as u64 - known))
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        let end = SeekFrom::Start(self.len);
        let written =
            self.file().and_then(|file| file.seek(end).and_then(|_| file.write_all(bytes)));
        written.map_err(|cause| {
            let message =
                format!("the server ignores ranges, and the file cannot be kept: {cause}");
            Failure::of_kind(ErrorKind::Io, message)
        })?;
        self.len += bytes.len() as u64;
        Ok(())
    }

    fn file(&mut self) -> std::io::Result<&mut File> {
        match &mut self.file {
            Some(file) => Ok(file),
            none => Ok(none.insert(tempfile::tempfile()?)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_merge_across_small_gaps_only() {
        assert_eq!(merge([20..30, 0..5, 3..4, 9..9, 7..10], 2), [0..10, 20..30]);
    }

    #[test]
    fn pieces_cover_their_range_and_keep_its_alignment() {
        const MIB: u64 = 1 << 20;
        let cut = |share| split(vec![0..1, MIB..10 * MIB + 1], share).collect::<Vec<_>>();
        assert_eq!(cut(u64::MAX), [0..1, MIB..9 * MIB, 9 * MIB..10 * MIB + 1]);
        assert_eq!(cut(0).len(), 11);
    }
}

//! A forked child reads what its parent opened, over real connections.

#![cfg(unix)]

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::{panic, thread};

use tensorfile::Blob;
use tensorfile_remote::Remote;

const LEN: u64 = 1 << 30;
const PARENT: u64 = 1 << 20;
const CHILD: u64 = 2 << 20;

/// Serves a file in which each byte is its offset's lowest. Logs each request's port and offset.
fn serve(mut stream: TcpStream, log: &Mutex<Vec<(u16, u64)>>) {
    let port = stream.peer_addr().unwrap().port();
    for line in BufReader::new(stream.try_clone().unwrap()).lines().map_while(Result::ok) {
        let Some((first, last)) =
            line.strip_prefix("range: bytes=").and_then(|it| it.split_once('-'))
        else {
            continue;
        };
        let (first, last): (u64, u64) = (first.parse().unwrap(), last.parse().unwrap());
        log.lock().unwrap().push((port, first));
        let headers = format!(
            "content-range: bytes {first}-{last}/{LEN}\r\ncontent-length: {}",
            last + 1 - first
        );
        let mut reply = format!("HTTP/1.1 206 Partial Content\r\n{headers}\r\n\r\n").into_bytes();
        reply.extend((first..=last).map(|offset| offset as u8));
        stream.write_all(&reply).unwrap();
    }
}

fn reads(blob: &dyn Blob, offset: u64) -> bool {
    let mut out = [9; 3];
    blob.read_at(offset, &mut out).is_ok() && out == [0, 1, 2]
}

/// Whether `work` succeeds in a child, within a minute.
fn in_child(work: impl FnOnce() -> bool) -> bool {
    let mut status = 0;
    // SAFETY: the child runs code that is meant to work after a fork, and never returns.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(60);
                libc::_exit(
                    (!panic::catch_unwind(panic::AssertUnwindSafe(work)).unwrap_or(false)).into(),
                )
            }
            child => child > 0 && libc::waitpid(child, &mut status, 0) == child && status == 0,
        }
    }
}

#[test]
fn children_of_a_busy_parent_use_connections_of_their_own() {
    let (listener, log) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::default()));
    let (url, served) = (format!("http://{}/file", listener.local_addr().unwrap()), log.clone());
    thread::spawn(move || {
        for stream in listener.incoming() {
            let log = served.clone();
            thread::spawn(move || serve(stream.unwrap(), &log));
        }
    });
    // The parent is nearly always using its one connection when it forks.
    let remote = Remote::new(url).unwrap().cache(None).connections(1).retries(0);
    let open = || remote.folder().and_then(|(folder, name)| folder.open(&name)).unwrap();
    let (blob, mut idle, is_done) = (open(), Some(open()), AtomicBool::new(false));

    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                assert!(reads(&*blob, PARENT));
            }
        });
        let all_work = (0..10).all(|_| {
            in_child(|| {
                drop(idle.take());
                reads(&*blob, CHILD) && reads(&*open(), CHILD) && in_child(|| reads(&*blob, CHILD))
            })
        });
        is_done.store(true, Relaxed);
        assert!(all_work);
    });

    assert!(reads(&*idle.unwrap(), PARENT));
    let log = log.lock().unwrap();
    let ports =
        |offset| log.iter().filter(move |request| request.1 == offset).map(|request| request.0);
    assert_eq!(ports(CHILD).count(), 30);
    assert!(ports(CHILD).all(|port| ports(PARENT).all(|parents| parents != port)));
}

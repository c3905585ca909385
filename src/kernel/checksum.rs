//! CRC-32 over threads.

use crc32fast::Hasher;

use super::pool::{self, TASK_BYTES};

/// The CRC-32 of `bytes`, as a hasher that can be continued or combined.
pub(crate) fn crc32(bytes: &[u8]) -> Hasher {
    let mut whole = Hasher::new();
    if bytes.len() <= TASK_BYTES || pool::threads() == 1 {
        whole.update(bytes);
        return whole;
    }
    let mut parts = vec![Hasher::new(); bytes.len().div_ceil(TASK_BYTES)];
    let tasks = bytes.chunks(TASK_BYTES).zip(&mut parts);
    pool::try_for_each(bytes.len() as u64, tasks, |(bytes, part)| {
        part.update(bytes);
        Ok(())
    })
    .expect("hashing cannot fail");
    parts.iter().for_each(|part| whole.combine(part));
    whole
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_combine_to_the_checksum_of_the_whole() {
        let bytes = b"123456789".repeat(TASK_BYTES / 4);
        assert_eq!(crc32(&bytes[..9]).finalize(), 0xcbf4_3926);
        for cut in [0, 1, TASK_BYTES + 1, bytes.len()] {
            let mut hasher = crc32(&bytes[..cut]);
            hasher.combine(&crc32(&bytes[cut..]));
            assert_eq!(hasher.finalize(), crc32fast::hash(&bytes));
        }
    }
}

//! Reading a file that a user has named.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use weftline_hal_core::Bytes;

/// The whole file, unless it has more than `limit`. A device such as `/dev/zero` has no end.
pub fn read(path: &Path, limit: Bytes) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(limit.0 as u64 + 1).read_to_end(&mut bytes)? > limit.0 {
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("it is longer than the limit of {limit}"),
        ));
    }
    Ok(bytes)
}

//! Takes a process's sockets away from the children that it forks.
//!
//! A child that never calls `exec`, such as a data loader's worker, would keep them open after the process has died.
//! Peers on other hosts would then take the process for alive, for as long as the child lives.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

/// A bit for each descriptor, up to Linux's default ceiling. There is no lock, since a child could inherit it held.
static SOCKETS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
/// How many of those words have ever been used.
static WORDS: AtomicUsize = AtomicUsize::new(0);

pub(super) fn withhold(socket: &OwnedFd) {
    static GUARDED: Once = Once::new();
    // SAFETY: the handler only reads atomics and makes system calls, as a child of a process with threads may.
    GUARDED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(replace_all)) });
    let number = socket.as_raw_fd() as usize;
    WORDS.fetch_max(number / 64 + 1, Ordering::Relaxed);
    SOCKETS.get(number / 64).map(|word| word.fetch_or(1 << (number % 64), Ordering::SeqCst));
}

/// Must be called before a withheld socket is closed.
pub(super) fn forget(socket: &OwnedFd) {
    let number = socket.as_raw_fd() as usize;
    SOCKETS.get(number / 64).map(|word| word.fetch_and(!(1 << (number % 64)), Ordering::SeqCst));
}

/// Puts a socket that leads nowhere in the place of each. Closing them would free numbers that the child's copies of
/// their owners may yet close.
extern "C" fn replace_all() {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let Ok(blank) = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None) else { return };
    for (index, word) in SOCKETS.iter().enumerate().take(WORDS.load(Ordering::Relaxed)) {
        let bits = word.swap(0, Ordering::Relaxed);
        for number in (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| 64 * index as i32 + bit) {
            // The kernel copies the descriptors before the memory, so the number may still be that of an earlier file.
            let mut kind = libc::AF_UNSPEC;
            let mut length = size_of_val(&kind) as libc::socklen_t;
            // SAFETY: the kernel writes one `int`. The descriptor that is replaced belongs to a `Socket`, which a child
            // must not use.
            unsafe {
                if libc::getsockopt(
                    number,
                    libc::SOL_SOCKET,
                    libc::SO_DOMAIN,
                    (&raw mut kind).cast(),
                    &mut length,
                ) == 0
                {
                    libc::dup3(blank.as_raw_fd(), number, libc::O_CLOEXEC);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::sockets::Socket;

    #[test]
    fn only_the_parent_has_a_socket_after_a_fork() {
        let (listener, mut status) = (Socket::listen(([127, 0, 0, 1], 0).into(), None).unwrap(), -1);
        // SAFETY: the child makes two system calls, and the parent passes a valid pointer.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(listener.local_address().is_ok().into()),
                child => libc::waitpid(child, &mut status, 0),
            };
        }
        assert_eq!((status, listener.local_address().is_ok()), (0, true));
    }
}

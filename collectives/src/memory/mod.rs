//! Memory that peers can reach: buffers, registrations and windows.

mod block;
mod buffer;
mod closing;
mod exports;
mod imports;
mod registration;
mod window;

pub(crate) use self::block::{Block, Placement};
pub use self::buffer::Buffer;
pub(crate) use self::closing::Windows;
pub(crate) use self::exports::Exports;
pub(crate) use self::imports::Imports;
use self::registration::Registered;
pub use self::registration::Registration;
pub(crate) use self::registration::Registry;
pub use self::window::Window;
pub(crate) use self::window::{Counter, Pane};

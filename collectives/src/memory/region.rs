//! Memory that a call can borrow.

use std::marker::PhantomData;

use weftline_hal_core::{Address, Element};

/// Contiguous elements, on the host or on a device, that a call can borrow.
///
/// # Safety
/// The located elements must stay readable while the value is borrowed. While it is borrowed mutably they must
/// be writable, and no other reference may cover them.
///
/// The elements may still change while borrowed: peers write a [`Window`](super::Window) at any time, through
/// mappings of their own. So the address is good for copies and for calls, and never for making a reference.
pub unsafe trait Region {
    /// The type of the elements.
    type Element: Element;

    /// The first element's address, and the number of elements.
    fn locate(&self) -> (Address, usize);

    /// Like [`Self::locate`], for writing.
    fn locate_mut(&mut self) -> (Address, usize) {
        self.locate()
    }

    /// Whether the CPU can dereference the address.
    fn is_host_memory(&self) -> bool;
}

macro_rules! host_regions {
    ($([$($generics:tt)*] $owner:ty),*) => {$(
        // SAFETY: these are Rust's own rules for borrowed slices.
        unsafe impl<T: Element, $($generics)*> Region for $owner {
            type Element = T;

            fn locate(&self) -> (Address, usize) {
                (Address::of(self.as_ptr()), self.len())
            }

            fn locate_mut(&mut self) -> (Address, usize) {
                (Address::of(self.as_mut_ptr()), self.len())
            }

            fn is_host_memory(&self) -> bool {
                true
            }
        }
    )*};
}
host_regions!([] [T], [] Vec<T>, [] Box<[T]>, [const N: usize] [T; N]);

/// Elements that are known by their address, such as those of another library's tensor.
#[derive(Debug)]
pub struct RawRegion<T> {
    address: Address,
    len: usize,
    is_host_memory: bool,
    element: PhantomData<T>,
}

impl<T: Element> RawRegion<T> {
    /// `len` elements in the memory of an accelerator.
    ///
    /// # Safety
    /// For as long as a call borrows the result, the elements must be as [`Region`] requires.
    pub unsafe fn on_device(address: Address, len: usize) -> Self {
        Self { address, len, is_host_memory: false, element: PhantomData }
    }

    /// `len` elements that the CPU can dereference.
    ///
    /// # Safety
    /// As for [`Self::on_device`].
    pub unsafe fn on_host(address: Address, len: usize) -> Self {
        Self { address, len, is_host_memory: true, element: PhantomData }
    }
}

// SAFETY: whoever made the value has promised this.
unsafe impl<T: Element> Region for RawRegion<T> {
    type Element = T;

    fn locate(&self) -> (Address, usize) {
        (self.address, self.len)
    }

    fn is_host_memory(&self) -> bool {
        self.is_host_memory
    }
}

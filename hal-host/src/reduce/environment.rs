//! Shields the arithmetic from a caller's floating-point modes, such as flush-to-zero.

/// While it lives, this thread rounds to nearest even, keeps subnormals and traps on nothing.
///
/// The compiler does not know that arithmetic depends on the modes. It stays inside the guard because it
/// reads and writes memory, which the assembly here is not declared to leave alone.
pub(crate) struct DefaultEnvironment {
    /// The caller's modes, if they had to change.
    saved: Option<u64>,
}

impl DefaultEnvironment {
    #[inline]
    pub fn enter() -> Self {
        let modes = register::read();
        let saved = (modes & register::MODES != register::DEFAULT).then_some(modes);
        if saved.is_some() {
            register::write(register::DEFAULT);
        }
        Self { saved }
    }
}

impl Drop for DefaultEnvironment {
    #[inline]
    fn drop(&mut self) {
        if let Some(modes) = self.saved {
            register::write(modes);
        }
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
pub(super) mod register {
    use std::arch::asm;

    /// Everything but the sticky exception flags.
    pub const MODES: u64 = 0xffc0;
    pub const DEFAULT: u64 = 0x1f80;

    #[inline]
    pub fn read() -> u64 {
        let mut value = 0u32;
        // SAFETY: stores four bytes in `value`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut value, options(nostack, preserves_flags)) };
        value.into()
    }

    pub fn write(value: u64) {
        let value = value as u32;
        // SAFETY: loads the modes that Rust assumes, or those that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const value, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
pub(super) mod register {
    use std::arch::asm;

    pub const MODES: u64 = !0;
    pub const DEFAULT: u64 = 0;

    #[inline]
    pub fn read() -> u64 {
        let value;
        // SAFETY: reads a register that every thread may read.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nostack, preserves_flags)) };
        value
    }

    pub fn write(value: u64) {
        // SAFETY: loads the modes that Rust assumes, or those that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) value, options(nostack, preserves_flags)) };
    }
}

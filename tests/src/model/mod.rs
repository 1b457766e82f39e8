//! Calls drawn from a seed, and what each must leave in memory.

mod case;
mod counted;
mod experts;
mod image;
mod layout;
mod norm;
mod number;
mod sheet;
mod values;

pub use self::case::{Case, Draw, Form, Storage};
pub use self::counted::{CountedCase, CountedSpec};
pub use self::experts::{Layer, Round, RoundSpec, Routing};
pub use self::image::Image;
pub use self::layout::Layout;
pub use self::norm::{FLOATS, NormCase, NormSpec, Scaling};
pub use self::sheet::{Field, Found, Placement, Sheet};
pub use self::values::{Pattern, Values};

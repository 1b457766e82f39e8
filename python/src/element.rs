//! The element types of arrays, and how the library carries each.

use weftline::{DataType, Error, Operator, Result};

/// A type of element. One that the library lacks travels as several `units` of one that it has.
#[derive(Debug, PartialEq)]
pub struct Dtype {
    /// NumPy's and PyTorch's name.
    pub name: &'static str,
    /// DLPack's code.
    pub code: u8,
    pub unit: DataType,
    pub units: usize,
    /// The operators that give the right result on its units, unless all do.
    operators: Option<&'static [Operator]>,
}

const fn native(name: &'static str, code: u8, unit: DataType) -> Dtype {
    Dtype { name, code, unit, units: 1, operators: None }
}

const fn bytes(name: &'static str, code: u8, units: usize) -> Dtype {
    Dtype { name, code, unit: DataType::U8, units, operators: Some(&[]) }
}

const fn complex(name: &'static str, unit: DataType) -> Dtype {
    Dtype { name, code: 5, unit, units: 2, operators: Some(&[Operator::Sum, Operator::Average]) }
}

static DTYPES: &[Dtype] = &[
    native("float32", 2, DataType::F32),
    native("float64", 2, DataType::F64),
    native("float16", 2, DataType::F16),
    native("bfloat16", 4, DataType::Bf16),
    native("float8_e4m3fn", 10, DataType::F8E4M3),
    native("float8_e5m2", 12, DataType::F8E5M2),
    native("int8", 0, DataType::I8),
    native("int32", 0, DataType::I32),
    native("int64", 0, DataType::I64),
    native("uint8", 1, DataType::U8),
    native("uint32", 1, DataType::U32),
    native("uint64", 1, DataType::U64),
    complex("complex32", DataType::F16),
    complex("complex64", DataType::F32),
    complex("complex128", DataType::F64),
    Dtype { operators: Some(&[Operator::Min, Operator::Max]), ..bytes("bool", 6, 1) },
    bytes("int16", 0, 2),
    bytes("uint16", 1, 2),
    bytes("float8_e3m4", 7, 1),
    bytes("float8_e4m3", 8, 1),
    bytes("float8_e4m3b11fnuz", 9, 1),
    bytes("float8_e4m3fnuz", 11, 1),
    bytes("float8_e5m2fnuz", 13, 1),
    bytes("float8_e8m0fnu", 14, 1),
];

impl Dtype {
    pub fn of_dlpack(code: u8, bits: u8) -> Option<&'static Self> {
        DTYPES.iter().find(|dtype| dtype.code == code && dtype.size() * 8 == usize::from(bits))
    }

    pub fn named(name: &str) -> Result<&'static Self> {
        DTYPES.iter().find(|dtype| dtype.name == name).ok_or_else(|| {
            let names = Vec::from_iter(DTYPES.iter().map(|dtype| dtype.name)).join(", ");
            Error::invalid(format!("unknown dtype {name:?}")).with_hint(format!("use one of {names}"))
        })
    }

    /// The bytes in one element.
    pub fn size(&self) -> usize {
        self.unit.size().0 * self.units
    }

    /// A count or an offset in units. One that overflows is too large for any array, which the library reports.
    pub fn in_units(&self, elements: usize) -> usize {
        elements.saturating_mul(self.units)
    }

    pub fn check_operator(&self, operator: Operator) -> Result<()> {
        let Some(known) = self.operators.filter(|known| !known.contains(&operator)) else { return Ok(()) };
        let error = Error::invalid(format!("{} cannot be reduced with \"{operator}\"", self.name));
        Err(error.with_hint(match known {
            [first, second] => format!("it has only \"{first}\" and \"{second}\", with no factor"),
            _ => "convert the array to a wider integer or a float".into(),
        }))
    }
}

/// Evaluates `$body` with `$T` as the Rust type of a [`DataType`].
macro_rules! with_type {
    ($data_type:expr, $T:ident => $body:expr) => {
        with_type!($data_type, $T => $body; I8: i8, U8: u8, I32: i32, U32: u32, I64: i64, U64: u64, F32: f32, F64: f64,
            F16: weftline::f16, Bf16: weftline::bf16, F8E4M3: weftline::F8E4M3, F8E5M2: weftline::F8E5M2)
    };
    ($data_type:expr, $T:ident => $body:expr; $($name:ident: $rust:ty),*) => {
        match $data_type {
            $(weftline::DataType::$name => {
                type $T = $rust;
                $body
            })*
            other => unreachable!("the table of dtypes has no {other}"),
        }
    };
}
pub(crate) use with_type;

//! The boundary's own rules, with both sides in one program. The suite tests whole backends across it.

use super::object::Head;
use super::*;
use crate::{Capability, Device};

struct Touchy;

impl Backend for Touchy {
    fn name(&self) -> &str {
        "touchy"
    }

    fn device_count(&self) -> Capability<usize> {
        Ok(3)
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Device>> {
        assert!(index > 0, "do not touch device {index}");
        Err(Error::invalid("it is busy").with_code(-7).with_hint("wait"))
    }
}

crate::export_plugin!(backends: [Touchy]);

#[test]
fn errors_cross_whole_and_panics_become_errors() {
    // SAFETY: the manifest is this program's.
    let backend = unsafe { Manifest::open(&WEFTLINE_PLUGIN) }.unwrap().backends.remove(0);
    assert_eq!((backend.name(), backend.device_count()), ("touchy", Ok(3)));
    // SAFETY: the backend takes no context.
    let refusal = unsafe { backend.use_context(std::ptr::NonNull::dangling()) };
    assert_eq!(refusal, Err(Error::unsupported("the touchy backend takes no context")));
    assert_eq!(backend.open(1).err(), Touchy.open(1).err());
    assert_eq!(backend.open(0).err().unwrap().to_string(), "a plug-in has panicked: do not touch device 0");
}

#[test]
fn another_version_is_refused_before_anything_else_is_read() {
    // SAFETY: the manifest says that it has another version.
    let error = unsafe { Manifest::open([VERSION + 1, 8].as_ptr().cast()) }.err().unwrap();
    assert!(error.to_string().starts_with("it has ABI version 5, and this release needs 4"), "{error}");
}

#[test]
fn entries_past_an_older_table_are_absent() {
    use super::value::Cross;
    // SAFETY: an object is two pointers, and a table its size and then pointers. The copy of the table has
    // the first two entries, and outlives the backend.
    unsafe {
        let [this, table]: [*const usize; 2] =
            std::mem::transmute(Arc::<dyn Backend>::export(Arc::new(Touchy)));
        let mut older = table.cast::<[usize; 4]>().read();
        older[0] = size_of::<Head>() + 2 * size_of::<usize>();
        let backend = Arc::<dyn Backend>::import(std::mem::transmute::<[*const usize; 2], Object>([
            this,
            older.as_ptr(),
        ]))
        .unwrap();
        assert_eq!((backend.device_count(), backend.driver()), (Ok(3), None));
        assert_eq!(backend.open(1).err(), Some(Error::unsupported("the plug-in has no open")));
    }
}

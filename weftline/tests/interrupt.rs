//! A thread ends its own wait.

use std::cell::Cell;

use weftline::{Builder, ErrorKind, Operator, UniqueId, interruptible};

#[test]
fn only_a_long_wait_asks_and_a_yes_ends_it() {
    let (builder, questions) = (Builder::new().backend("host"), Cell::new(0));
    let third_time = || questions.replace(questions.get() + 1) == 2;

    let alone = builder.connect_all(1).unwrap().remove(0);
    interruptible(&[&alone], third_time, || alone.barrier().and(alone.wait_until_idle())).unwrap();
    assert_eq!(questions.get(), 0);

    let (ranks, mut data) = (builder.connect_all(2).unwrap(), [1.0_f32]);
    let call = || ranks[0].all_reduce_in_place(&mut data, Operator::Sum);
    assert_eq!(interruptible(&[&ranks[0]], third_time, call).unwrap_err().kind(), ErrorKind::Aborted);
    assert_eq!((questions.take(), data[0].is_nan()), (3, true));
    assert_eq!(ranks[1].receive(&mut data, 0).unwrap_err().kind(), ErrorKind::Aborted);

    let join = || builder.connect(UniqueId::loopback()?, 0, 2);
    assert_eq!(interruptible(&[], third_time, join).unwrap_err().kind(), ErrorKind::Aborted);
}

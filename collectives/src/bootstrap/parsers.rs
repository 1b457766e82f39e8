//! What must hold for any bytes from outside. Property tests and the fuzzer both check it.

use std::io::{Cursor, Read, Write};

use weftline_hal_support::auth::{Handshake, Role};

use super::UniqueId;
use super::connection::PURPOSE;
use super::message::Message;

/// Panics unless `bytes`, as a frame, an id and an outsider's handshake, is refused or read faithfully.
pub fn check_parsers(bytes: &[u8]) {
    if let Ok(Some((message, length))) = Message::decode(bytes) {
        let frame = message.encode();
        let (again, _) = Message::decode(frame.bytes()).unwrap().unwrap();
        assert!(length <= bytes.len() && again.encode().bytes() == frame.bytes());
    }
    if let Ok(id) = UniqueId::from_bytes(bytes).or_else(|_| String::from_utf8_lossy(bytes).parse()) {
        assert_eq!(id.to_string().parse(), Ok(id));
    }
    let mut handshake = Handshake::new(Role::Acceptor, b"secret", PURPOSE, 0).unwrap();
    assert!(handshake.advance(&mut Stranger(Cursor::new(bytes))).is_err());
}

struct Stranger<'a>(Cursor<&'a [u8]>);

impl Read for Stranger<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Stranger<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;
    use weftline_hal_core::{Error, Rank};

    use super::super::message::{Event, Summons, Verdict};
    use super::super::peer::Peer;
    use super::*;

    fn sound_inputs() -> Vec<Vec<u8>> {
        let id = UniqueId::encode(vec![([127, 0, 0, 1], 9).into()], [7; 32], false);
        let messages = [
            Message::Verdict(Verdict::Met(vec![Peer::this(Rank(2)); 2])),
            Message::Verdict(Verdict::Summoned(Summons { id, rank: Rank(1), size: 2 })),
            Message::Event(Event::Failed { from: Rank(1), error: Error::invalid("no").with_hint("yes") }),
            Message::Gathered { round: 300, values: vec![vec![1, 2], Vec::new()] },
        ];
        let frames = messages.iter().map(|message| message.encode().bytes().to_vec());
        frames.chain([id.as_bytes().to_vec(), id.to_string().into()]).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn damaged_input_is_refused_or_read_faithfully(
            mut bytes in prop::sample::select(sound_inputs()),
            damage in prop::collection::vec(any::<(Index, u8)>(), 0..4),
            cut in prop::option::weighted(0.2, any::<Index>()),
        ) {
            let sound = bytes.clone();
            damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
            bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
            check_parsers(&bytes);
            prop_assert!(bytes == sound || UniqueId::from_bytes(&bytes).is_err());
        }
    }
}

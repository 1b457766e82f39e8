//! Writes the file in which Cray's PALS describes a job, as version 5 of its format lays it out.

/// The file for a job whose rank `r` runs on `hosts[places[r]]`.
pub fn apinfo(hosts: &[&str], places: &[usize]) -> Vec<u8> {
    const HEADER: usize = 160;
    let int = |value: usize| (value as i32).to_ne_bytes();
    // A rank has its number on its host, its command's and its host's. A host has a number and a name.
    let rank = |rank: usize| {
        let local = places[..rank].iter().filter(|&&host| host == places[rank]).count();
        [int(local), int(0), int(places[rank])].concat()
    };
    let host = |index: usize| [&int(index), format!("{:\0<64}", hosts[index]).as_bytes()].concat();
    let (ranks, hosts) =
        (Vec::from_iter((0..places.len()).map(rank)), Vec::from_iter((0..hosts.len()).map(host)));

    // The tables are those of network profiles, commands, ranks, hosts and NICs. An `int` is padded to 8 bytes.
    let (mut tables, mut body) = (Vec::new(), Vec::new());
    for entries in [vec![], vec![[int(places.len()), int(1), int(1)].concat()], ranks, hosts, vec![]] {
        tables.extend(
            [entries.first().map_or(0, Vec::len), HEADER + body.len()].map(usize::to_ne_bytes).concat(),
        );
        tables.extend([int(entries.len()), int(0)].concat());
        body.extend(entries.concat());
    }
    let mut file = [&int(5)[..], &int(0), &(HEADER + body.len()).to_ne_bytes(), &tables].concat();
    file.resize(HEADER, 0);
    [file, body].concat()
}

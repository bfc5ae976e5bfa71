//! Just enough DER to write a certificate. rcgen cannot write the unusual and invalid ones that the tests need.

use time::OffsetDateTime;

pub fn tagged(tag: u8, contents: &[u8]) -> Vec<u8> {
    let length = match contents.len() {
        short @ ..0x80 => vec![short as u8],
        long @ ..0x100 => vec![0x81, long as u8],
        long => vec![0x82, (long >> 8) as u8, long as u8],
    };
    [&[tag], &length[..], contents].concat()
}

pub fn sequence(parts: &[Vec<u8>]) -> Vec<u8> {
    tagged(0x30, &parts.concat())
}

pub fn oid(arcs: &[u32]) -> Vec<u8> {
    let base_128 = |arc: u32| {
        let digits = (0..5)
            .rev()
            .map(move |place| (place, arc >> (7 * place)))
            .filter(|(place, high)| *high > 0 || *place == 0);
        digits.map(|(place, high)| high as u8 & 0x7f | if place > 0 { 0x80 } else { 0 })
    };
    let arcs = [arcs[0] * 40 + arcs[1]].into_iter().chain(arcs[2..].iter().copied());
    tagged(6, &arcs.flat_map(base_128).collect::<Vec<_>>())
}

pub fn time(at: OffsetDateTime) -> Vec<u8> {
    let parts = [(at.year() % 100) as u8, at.month().into(), at.day(), at.hour(), at.minute(), at.second()];
    tagged(0x17, (parts.map(|part| format!("{part:02}")).concat() + "Z").as_bytes())
}

//! Just enough protobuf to follow a path of field numbers, and to write a short message.

/// The prefix of the envelope (`runtime.Unknown`) that wraps every Kubernetes object.
const MAGIC: &[u8] = b"k8s\0";

/// Returns the length-delimited field at `path`.
pub fn bytes_at<'a>(message: &'a [u8], path: &[u64]) -> Option<&'a [u8]> {
    path.iter().try_fold(message, |message, number| match field(message, *number)? {
        Field::Bytes(bytes) => Some(bytes),
        Field::Number(_) => None,
    })
}

pub fn number_at(message: &[u8], number: u64) -> Option<u64> {
    match field(message, number)? {
        Field::Number(value) => Some(value),
        Field::Bytes(_) => None,
    }
}

/// Returns the object's own message from inside its envelope.
pub fn unwrap(envelope: &[u8]) -> Option<&[u8]> {
    bytes_at(envelope.strip_prefix(MAGIC)?, &[2])
}

/// Returns the envelope's `apiVersion` and `kind`.
pub fn type_of(envelope: &[u8]) -> Option<(&[u8], &[u8])> {
    let type_meta = bytes_at(envelope.strip_prefix(MAGIC)?, &[1])?;
    Some((bytes_at(type_meta, &[1])?, bytes_at(type_meta, &[2])?))
}

pub fn wrap(api_version: &[u8], kind: &[u8], object: &[u8]) -> Vec<u8> {
    let type_meta = [bytes(1, api_version), bytes(2, kind)].concat();
    [MAGIC, &bytes(1, &type_meta), &bytes(2, object)].concat()
}

/// Encodes a length-delimited field.
pub fn bytes(number: u64, value: &[u8]) -> Vec<u8> {
    [&varint(number << 3 | 2), &varint(value.len() as u64), value].concat()
}

/// Encodes an integer field.
pub fn number(number: u64, value: u64) -> Vec<u8> {
    [varint(number << 3), varint(value)].concat()
}

enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

fn field(mut message: &[u8], number: u64) -> Option<Field<'_>> {
    loop {
        let tag = take_varint(&mut message)?;
        let value = match tag & 7 {
            0 => Field::Number(take_varint(&mut message)?),
            1 => Field::Bytes(message.split_off(..8)?),
            2 => {
                let length = usize::try_from(take_varint(&mut message)?).ok()?;
                Field::Bytes(message.split_off(..length)?)
            }
            5 => Field::Bytes(message.split_off(..4)?),
            _ => return None,
        };
        if tag >> 3 == number {
            return Some(value);
        }
    }
}

fn take_varint(input: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = input.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut encoded = Vec::new();
    while value >= 0x80 {
        encoded.push(value as u8 | 0x80);
        value >>= 7;
    }
    encoded.push(value as u8);
    encoded
}

//! The East Asian character sets: encoding_rs, corrected to what MySQL gives.

use encoding_rs::{BIG5, EUC_JP, EUC_KR, Encoding, GB18030, GBK, SHIFT_JIS};

use super::exceptions::{self, Run};

pub struct MultiByte {
    encoding: &'static Encoding,
    exceptions: &'static [Run],
}

/// Each set's name, and the most bytes in a character.
pub static SETS: [(&str, u8, MultiByte); 9] = [
    ("big5", 2, MultiByte { encoding: BIG5, exceptions: exceptions::BIG5 }),
    ("cp932", 2, MultiByte { encoding: SHIFT_JIS, exceptions: &[] }),
    ("eucjpms", 3, MultiByte { encoding: EUC_JP, exceptions: exceptions::EUCJPMS }),
    ("euckr", 2, MultiByte { encoding: EUC_KR, exceptions: &[] }),
    ("gb18030", 4, MultiByte { encoding: GB18030, exceptions: exceptions::GB18030 }),
    ("gb2312", 2, MultiByte { encoding: GBK, exceptions: exceptions::GB2312 }),
    ("gbk", 2, MultiByte { encoding: GBK, exceptions: exceptions::GBK }),
    ("sjis", 2, MultiByte { encoding: SHIFT_JIS, exceptions: exceptions::SJIS }),
    ("ujis", 3, MultiByte { encoding: EUC_JP, exceptions: exceptions::UJIS }),
];

impl MultiByte {
    /// Takes one character from the front of `bytes`.
    pub fn next(&self, bytes: &mut &[u8]) -> Option<char> {
        let length = match **bytes {
            [] => return None,
            [..0x80, ..] => return bytes.split_off_first().map(|byte| char::from(*byte)),
            [0xa1..=0xdf, ..] if self.encoding == SHIFT_JIS => 1,
            [0x8f, ..] if self.encoding == EUC_JP => 3,
            [_, b'0'..=b'9', ..] if self.encoding == GB18030 => 4,
            _ => 2,
        };
        let encoded = bytes.split_off(..length.min(bytes.len()))?;
        Some(self.decode(encoded).unwrap_or('?'))
    }

    fn decode(&self, encoded: &[u8]) -> Option<char> {
        let code = encoded.iter().fold(0, |code, byte| code << 8 | u32::from(*byte));
        match self.exceptions.get(self.exceptions.partition_point(|(_, last, _)| *last < code)) {
            Some((first, _, '?')) if *first <= code => None,
            Some((first, _, start)) if *first <= code => {
                char::from_u32(u32::from(*start) + self.rank(code).checked_sub(self.rank(*first))?)
            }
            _ => {
                let mut buffer = [0; 16];
                let mut decoder = self.encoding.new_decoder_without_bom_handling();
                let (.., written) =
                    decoder.decode_to_utf8_without_replacement(encoded, &mut buffer, true);
                str::from_utf8(buffer.get(..written)?).ok()?.chars().next()
            }
        }
    }

    /// Numbers the codes without the gaps that their last bytes leave.
    fn rank(&self, code: u32) -> u32 {
        let (row, cell) = (code >> 8, code & 0xff);
        match self.encoding == BIG5 {
            true => row * 157 + if cell > 0xa0 { cell - 34 } else { cell },
            false => row * 94 + cell,
        }
    }
}

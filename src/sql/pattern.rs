//! The patterns of `SHOW … LIKE`.

/// SQL's `LIKE`, without regard to ASCII case.
pub fn like(pattern: &[u8], text: &[u8]) -> bool {
    let (mut p, mut t) = (0, 0);
    let mut retry = None;
    while let Some(byte) = text.get(t) {
        let width = match pattern.get(p..).unwrap_or_default() {
            [b'%', ..] => {
                p += 1;
                retry = Some((p, t));
                continue;
            }
            [b'_', ..] => Some(1),
            [b'\\', wanted, ..] => wanted.eq_ignore_ascii_case(byte).then_some(2),
            [wanted, ..] => wanted.eq_ignore_ascii_case(byte).then_some(1),
            [] => None,
        };
        match (width, retry) {
            (Some(width), _) => (p, t) = (p + width, t + 1),
            (None, Some((after_percent, from))) => {
                (p, t) = (after_percent, from + 1);
                retry = Some((p, t));
            }
            (None, None) => return false,
        }
    }
    pattern.iter().skip(p).all(|byte| *byte == b'%')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn like_backtracks_and_honours_escapes() {
        assert!(like(br"my\_ks/%0", b"MY_KS/80-c0"));
        assert!(!like(br"my\_ks/%", b"myxks/-80"));
        assert!(!like(b"a_", b"a"));
    }
}

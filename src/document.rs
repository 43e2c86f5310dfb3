//! What reading any file that people write has in common: its encoding, and help with spelling.

/// The text of a file saved as UTF-8 or UTF-16, with or without a byte-order mark.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let wide = |body: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = body.as_chunks().0.iter().map(|pair| unit(*pair)).collect();
        String::from_utf16(&units)
            .map_err(|_| "the file is not valid UTF-16: save it as UTF-8".to_owned())
    };
    match bytes {
        [0xff, 0xfe, body @ ..] => wide(body, u16::from_le_bytes),
        [0xfe, 0xff, body @ ..] => wide(body, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, body @ ..] | body => String::from_utf8(body.to_vec()).map_err(|error| {
            let line = line_of(body, error.utf8_error().valid_up_to());
            format!("line {line} is not valid UTF-8: save the file as UTF-8")
        }),
    }
}

pub fn line_of(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

/// Adds the nearest valid word to serde's "unknown field `x`, expected one of `a`, `b`".
pub fn with_suggestion(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let wrong = quoted.next().filter(|_| message.starts_with("unknown ")).map(str::to_lowercase);
    let nearest = wrong
        .and_then(|wrong| quoted.min_by_key(|valid| strsim::damerau_levenshtein(&wrong, valid)));
    match (nearest, message.split_once(", expected")) {
        (Some(nearest), Some((unknown, _))) => {
            format!("{}; did you mean `{nearest}`?", unknown.replace("field", "key"))
        }
        _ => message.to_owned(),
    }
}

//! Every column type, with SQL for its edge values and for random ones.

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

const RANDOM_VALUES: usize = 40;

pub struct Sample {
    pub column_type: String,
    pub values: Vec<String>,
}

struct Samples<'a> {
    all: Vec<Sample>,
    random: &'a mut StdRng,
}

impl Samples<'_> {
    /// `edges` are separated by `|`.
    fn add(
        &mut self,
        column_type: &str,
        edges: &str,
        mut value: impl FnMut(&mut StdRng) -> String,
    ) {
        let random = (0..RANDOM_VALUES).map(|_| value(self.random));
        let values = edges.split('|').map(String::from).chain(random).collect();
        self.all.push(Sample { column_type: column_type.into(), values });
    }
}

/// `version` is as in versioned comments.
pub fn samples(random: &mut StdRng, version: u32) -> Vec<Sample> {
    let mut samples = Samples { all: Vec::new(), random };
    for add in [numbers, times, strings, labels, documents] {
        add(&mut samples);
    }
    if version >= 90_000 {
        samples.add("vector(3)", "to_vector('[0]')", |random| {
            format!("to_vector('[{},-1,2]')", random.random::<f32>())
        });
    }
    samples.all
}

fn digits(random: &mut StdRng, most: usize) -> String {
    let count = random.random_range(0..=most);
    (0..count).map(|_| *b"0000123456789".choose(random).unwrap() as char).collect()
}

fn sign(random: &mut StdRng) -> &'static str {
    ["", "-"].choose(random).unwrap()
}

fn double(random: &mut StdRng) -> String {
    let exponent = if random.random() { -20..20 } else { -320..307 };
    format!("{}1.{}e{}", sign(random), digits(random, 18), random.random_range(exponent))
}

fn bytes(random: &mut StdRng, most: usize) -> String {
    let byte =
        |random: &mut StdRng| *[0, b' ', b'\'', b'\\', random.random()].choose(random).unwrap();
    let bytes: Vec<u8> = (0..random.random_range(0..=most)).map(|_| byte(random)).collect();
    format!("x'{}'", hex::encode(bytes))
}

fn text(random: &mut StdRng, most: usize) -> String {
    let letters: Vec<char> = "aAb  '\"\\\0\t\n\x1f\x7f%éÄßЖ表ソ😀".chars().collect();
    let count = random.random_range(0..=most);
    let text: String = (0..count).map(|_| letters.choose(random).unwrap()).collect();
    format!("_utf8mb4 x'{}'", hex::encode(text))
}

fn numbers(samples: &mut Samples<'_>) {
    for (name, bits) in [("tiny", 8), ("small", 16), ("medium", 24), ("", 32), ("big", 64)] {
        let half = 1_i128 << (bits - 1);
        for (suffix, low) in [("", -half), (" unsigned", 0), (" zerofill", 0)] {
            let high = low + 2 * half - 1;
            let edges = format!("{low}|{high}|0|1|{}", low + half - 1);
            samples.add(&format!("{name}int{suffix}"), &edges, |random| {
                random.random_range(low..=high).to_string()
            });
        }
    }
    let sizes = [
        (1, 0),
        (1, 1),
        (5, 2),
        (9, 0),
        (10, 3),
        (14, 6),
        (18, 9),
        (22, 7),
        (30, 30),
        (65, 0),
        (65, 30),
    ];
    for (precision, scale) in sizes {
        let most = format!("0{}.{}", "9".repeat(precision - scale), "9".repeat(scale));
        let edges = format!("0|{most}|-{most}|1e-{scale}|-1e-{scale}");
        samples.add(&format!("decimal({precision},{scale})"), &edges, |random| {
            let whole = digits(random, precision - scale);
            format!("{}0{whole}.{}", sign(random), digits(random, scale))
        });
    }
    samples.add("decimal(8,2) zerofill", "0|0.5|100", |random| format!("0{}", digits(random, 6)));
    let common = "0|-0e0|0.1|1e13|1.5e14|1e15|1.5e15|1e16|1e-5|1e-7|1e-15|1e-16|16777217|1e23";
    samples.add("float", &format!("{common}|3.4028234e38|-1.17549435e-38|1e-45"), |random| {
        format!("{}1.{}e{}", sign(random), digits(random, 9), random.random_range(-40..38))
    });
    let far =
        "1.7976931348623157e308|5e-324|9007199254740993|1234567890123456.7|-1.2345678901234567e-15";
    samples.add("double", &format!("{common}|{far}"), double);
    for name in ["float(7,3)", "double(12,4) unsigned"] {
        samples
            .add(name, "0|1.1", |random| format!("0{}.{}", digits(random, 3), digits(random, 5)));
    }
    for bits in [1, 8, 9, 33, 64] {
        let most = u64::MAX >> (64 - bits);
        samples.add(&format!("bit({bits})"), &format!("0|{most}"), |random| {
            random.random_range(0..=most).to_string()
        });
    }
}

fn date(random: &mut StdRng) -> String {
    let (month, day) = (random.random_range(0..=12), random.random_range(0..=31));
    format!("{:04}-{month:02}-{day:02}", random.random_range(0..=9999))
}

fn clock(random: &mut StdRng, hours: u32) -> String {
    let [hour, minute, second] = [hours, 60, 59].map(|end| random.random_range(0..end));
    format!("{hour}:{minute}:{second}.{}", digits(random, 6))
}

fn times(samples: &mut Samples<'_>) {
    samples.add("year", "0|1901|2000|2155", |random| random.random_range(1901..=2155).to_string());
    samples.add("date", "'0000-00-00'|'9999-12-31'|'2001-02-31'", |random| {
        format!("'{}'", date(random))
    });
    for digits in 0..=6 {
        let nines = "9".repeat(digits);
        let edges =
            format!("0|'838:59:59'|'-838:59:59'|'-0:0:0.{nines}'|'-0:0:1.1'|'-0:0:0.01'|'24:0:0'");
        samples.add(&format!("time({digits})"), &edges, |random| {
            format!("'{}{}'", sign(random), clock(random, 838))
        });
        let edges = format!("0|'1000-01-01'|'9999-12-31 23:59:59.{nines}'");
        samples.add(&format!("datetime({digits})"), &edges, |random| {
            format!("'{} {}'", date(random), clock(random, 24))
        });
        let edges = format!(
            "0|'1970-01-01 0:0:1'|'2000-02-29'|'2000-03-01'|'2023-12-31'|'2038-01-19 3:14:7.{nines}'"
        );
        samples.add(&format!("timestamp({digits})"), &edges, |random| {
            format!(
                "from_unixtime({}.{})",
                random.random_range(1..i32::MAX),
                self::digits(random, 6)
            )
        });
    }
}

fn strings(samples: &mut Samples<'_>) {
    for name in ["binary(5)", "binary(255)", "varbinary(255)", "varbinary(256)", "tinyblob", "blob"]
    {
        samples.add(name, "''|x'00'|x'610000'|'a '|repeat('z', 255)", |random| bytes(random, 5));
    }
    for name in ["mediumblob", "longblob", "mediumtext", "longtext"] {
        samples.add(name, "''|repeat('é', 40000)", |random| text(random, 9));
    }
    let collations = [
        "utf8mb4_0900_ai_ci",
        "utf8mb4_bin",
        "utf8mb4_ja_0900_as_cs_ks",
        "utf8mb3_general_ci",
        "latin1_german2_ci",
        "ucs2_general_ci",
        "utf16_bin",
        "utf16le_general_ci",
        "utf32_unicode_ci",
        "sjis_japanese_ci",
        "gb18030_chinese_ci",
        "cp1251_general_ci",
    ];
    for collation in collations {
        let charset = collation.split('_').next().unwrap();
        for name in ["char(9)", "char(255)", "varchar(9)", "varchar(300)", "text"] {
            samples.add(&format!("{name} collate {collation}"), "''|' '|'a '|'ae'|'ä'", |random| {
                format!("convert({} using {charset})", text(random, 9))
            });
        }
    }
    samples.add("char(0)", "''", |_| "''".into());
    samples.add("tinytext", "''", |random| text(random, 9));
}

fn labels(samples: &mut Samples<'_>) {
    let awkward = r"'z','it''s','a\\b','é','2','1','x\ny\0','unsigned)'";
    for charset in ["utf8mb4", "latin1", "utf16", "utf16le", "utf32", "binary"] {
        samples.add(&format!("enum({awkward},'a,b') charset {charset}"), "0|9", |random| {
            random.random_range(1..=9).to_string()
        });
        samples.add(&format!("set({awkward}) charset {charset}"), "0|255", |random| {
            random.random::<u8>().to_string()
        });
    }
    samples.add("enum(x'ff','a') charset binary", "1", |_| "2".into());
    let list =
        |count: u32| (0..count).rev().map(|n| format!("'m{n}'")).collect::<Vec<_>>().join(",");
    for count in [255, 256] {
        samples.add(&format!("enum({})", list(count)), &format!("1|{count}"), |random| {
            random.random_range(1..=count).to_string()
        });
    }
    for count in [9, 24, 32, 33, 64] {
        let most = u64::MAX >> (64 - count);
        samples.add(&format!("set({})", list(count)), &format!("0|{most}"), |random| {
            random.random_range(0..=most).to_string()
        });
    }
}

pub fn document(random: &mut StdRng, depth: u32) -> String {
    let members = |random: &mut StdRng, keys: bool| {
        let member = |_| {
            let key = if keys { format!("{}, ", text(random, 3)) } else { String::new() };
            key + &document(random, depth - 1)
        };
        (0..depth + 1).map(member).collect::<Vec<_>>().join(", ")
    };
    let value = match random.random_range(if depth == 0 { 2..10 } else { 0..4 }) {
        0 => return format!("json_array({})", members(random, false)),
        1 => return format!("json_object({})", members(random, true)),
        2 => double(random),
        3 => format!("json_quote({})", text(random, 9)),
        4 => format!("{}0{}.{}1", sign(random), digits(random, 25), digits(random, 12)),
        5 => (random.random::<i64>() >> random.random_range(0..64)).to_string(),
        6 => format!("cast({} as unsigned)", random.random::<u64>() >> random.random_range(0..64)),
        7 => format!("cast('{}{}' as time(6))", sign(random), clock(random, 838)),
        8 => bytes(random, 130),
        _ => ["'null'", "true", "false", "'[]'", "'{}'"].choose(random).unwrap().to_string(),
    };
    format!("cast({value} as json)")
}

fn documents(samples: &mut Samples<'_>) {
    let edges = [
        "'null'",
        r#"'""'"#,
        "'[-32768, 32768, -2147483649, 18446744073709551615, 1.0, -0.0, 1e15, 1e14]'",
        "json_array(1.500, 123456789012345678901234567890, 9088544342.689999e0, cast('a' as binary))",
        "json_array(date '2001-02-03', timestamp '2001-02-03 04:05:06.7', from_unixtime(1))",
        "json_object('k', repeat('x', 70000), 'n', 70000, 'o', json_array(-70000, true))",
        "json_array(repeat('x', 70000), cast(4000000000 as unsigned), -1)",
        "concat(repeat('[', 99), repeat(']', 99))",
    ];
    for _ in 0..3 {
        samples.add("json", &edges.join("|"), |random| document(random, 3));
    }
    for (name, shape) in [
        ("geometry", "linestring(point(0, 0), #)"),
        ("point", "st_srid(#, 4326)"),
        ("multipoint", "multipoint(#)"),
        ("polygon", "st_envelope(linestring(point(-1, -1), #))"),
        ("geometrycollection", "geometrycollection(#)"),
    ] {
        samples.add(name, &shape.replace('#', "point(1, 2)"), |random| {
            shape.replace('#', &format!("point({}, 2)", random.random::<f64>()))
        });
    }
}

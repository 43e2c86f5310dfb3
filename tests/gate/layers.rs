//! Imports point down only.

use std::path::{Path, PathBuf};

const LAYERS: [&[&str]; 4] = [
    &["sql", "routing", "wire", "binlog", "gtid", "document", "cold", "proptests"],
    &["buffer", "health", "backend", "topology", "net", "clock", "catalog"],
    &["gate", "schema", "control", "vstream", "workflow"],
    &["cli", "demo", "admin", "grpc", "config", "serve", "lib", "main"],
];

fn sources(path: &Path) -> Vec<PathBuf> {
    path.read_dir().map_or(vec![path.into()], |items| {
        items.flat_map(|item| sources(&item.unwrap().path())).collect()
    })
}

#[test]
fn no_module_imports_from_a_layer_above_it() {
    let layer = |module: &str| LAYERS.iter().position(|names| names.contains(&module));
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for file in sources(&root) {
        let module = Path::new(file.strip_prefix(&root).unwrap().iter().next().unwrap())
            .file_stem()
            .unwrap();
        let own =
            layer(module.to_str().unwrap()).unwrap_or_else(|| panic!("{file:?} is in no layer"));
        let text = std::fs::read_to_string(&file).unwrap();
        for path in text.split("crate::").skip(1) {
            let used = path.split(|char: char| !char.is_alphanumeric()).next().unwrap();
            assert!(layer(used).unwrap_or(LAYERS.len() - 1) <= own, "{file:?} uses {used}");
        }
        assert!(
            own > 0 || !["tokio", "std::net", "::now()"].iter().any(|impure| text.contains(impure)),
            "{file:?} is not pure"
        );
    }
}

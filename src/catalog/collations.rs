//! Reads how MySQL compares the texts of a collation. Each collation is read once.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;

use super::schema::Reading;
use crate::backend::admin::Admin;
use crate::routing::key::Weights;
use crate::routing::model::weighed_collations;
use crate::sql::charset::of_collation;
use crate::sql::quote;

impl Reading<'_> {
    /// Reads what is not yet known of the collations of the tables that have been found.
    pub async fn read_collations(&mut self) -> Result<()> {
        let schema = &mut self.found;
        for (name, table) in &schema.tables {
            for collation in table.columns.iter().filter_map(|column| column.collation.as_ref()) {
                if !schema.paddings.contains_key(collation) {
                    let padding = read_padding(self.admin, collation).await?;
                    schema.paddings.insert(collation.clone(), padding);
                }
            }
            for (charset, collation) in weighed_collations(self.vschema, name, table) {
                if !schema.weights.contains_key(collation) {
                    let weights = read_weights(self.admin, charset, collation).await?;
                    schema.weights.insert(collation.into(), Arc::new(weights));
                }
            }
        }
        Ok(())
    }
}

async fn read_padding(admin: &mut Admin, collation: &str) -> Result<Vec<u8>> {
    let charset = quote::name(of_collation(collation));
    let space = format!("CONVERT(' ' USING {charset}) COLLATE {}", quote::name(collation));
    admin.row(format!("SELECT IF({space} = '', WEIGHT_STRING({space}), X'')")).await
}

/// Takes the weights of the ASCII characters from MySQL, and keeps them only if every pair of
/// characters weighs what its two halves do. In Czech, for one, `ch` is a single letter.
async fn read_weights(admin: &mut Admin, charset: &str, collation: &str) -> Result<Weights> {
    let weigh = |text: &str| {
        format!(
            "WEIGHT_STRING(CONVERT({text} USING {}) COLLATE {})",
            quote::name(charset),
            quote::name(collation)
        )
    };
    let ascii = "WITH RECURSIVE c (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM c WHERE n < 127)";
    let singles: Vec<Vec<u8>> = admin
        .rows(format!("{ascii} SELECT {} FROM c ORDER BY n", weigh("CHAR(n USING ascii)")))
        .await?;
    let pairs =
        format!("{ascii} SELECT a.n, b.n, {} FROM c a, c b", weigh("CHAR(a.n, b.n USING ascii)"));
    let pairs: Vec<(usize, usize, Vec<u8>)> = admin.rows(pairs).await?;
    let mut weights = Weights {
        levels: collation.contains("_0900_") && !collation.ends_with("_bin"),
        ..Weights::default()
    };
    let singles: BTreeMap<usize, &[u8]> =
        singles.iter().map(|single| weights.first_level(single)).enumerate().collect();
    let single = |code: usize| singles.get(&code).copied().unwrap_or_default();
    if pairs
        .iter()
        .all(|(a, b, both)| weights.first_level(both) == [single(*a), single(*b)].concat())
    {
        weights.ascii = singles.values().map(|weight| weight.to_vec()).collect();
    }
    weights.space = single(usize::from(b' ')).to_vec();
    Ok(weights)
}

use std::{env, fs, path::Path};

use offcheck::protocol::{Reply, Request};
use schemars::schema_for;

#[test]
fn the_published_schemas_are_those_of_the_types() {
    let published = [
        ("request.json", schema_for!(Request), include_str!("../../../../docs/schemas/request.json")),
        ("reply.json", schema_for!(Reply), include_str!("../../../../docs/schemas/reply.json")),
    ];
    for (name, schema, published) in published {
        if env::var_os("OFFCHECK_UPDATE_SCHEMAS").is_some() {
            let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/schemas").join(name);
            fs::write(file, format!("{:#}\n", schema.as_value())).unwrap();
        } else {
            assert!(
                serde_json::from_str::<serde_json::Value>(published)
                    .is_ok_and(|published| published == *schema.as_value()),
                "docs/schemas/{name} is out of date: run `OFFCHECK_UPDATE_SCHEMAS=1 cargo nextest run -p offcheck schemas`"
            );
        }
    }
}

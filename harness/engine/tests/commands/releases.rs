use crate::support::{ADAPTER, Desk, TOY, assert_has};

#[test]
fn a_named_release_that_is_too_old_is_refused_before_any_download() {
    let desk = Desk::new();
    for arguments in [
        "compressed-tensors==0.9.2",
        "compressed-tensors --baseline 0.9.2",
        "compressed-tensors==0.21.0 --baseline Compressed_Tensors==0.9.2",
    ] {
        desk.write("cache/compressed-tensors-0.21.0/empty", "");
        let said = desk.offcheck(&format!("OFFCHECK_CACHE=cache PIP_NO_INDEX=1 run {arguments}"), 2);
        assert_has(&said, &["cannot drive compressed-tensors 0.9.2", ">=0.10.0"]);
        assert!(!said.contains("Installing"), "{said}");
    }
}

#[test]
fn a_checkout_that_is_too_old_is_refused_though_it_does_not_import() {
    let desk = Desk::new();
    desk.write("old/transformers/__init__.py", "__version__ = '4.53.0.dev0'\nraise ImportError\n");
    let old = desk.path("old");
    for backend in ["transformers", "peft"] {
        let said = desk.offcheck(&format!("PYTHONPATH={} run {backend} --out out", old.display()), 2);
        assert_has(&said, &["cannot drive transformers 4.53.0.dev0", ">=4.56.0"]);
    }
}

#[test]
fn a_users_range_holds_for_its_baseline_too() {
    let desk = Desk::new();
    let ranged = |range| format!("{ADAPTER}    packages = ['mylib']\n\n\nSUPPORTED_RELEASES = {range}\n");
    desk.write("mylib/__init__.py", "__version__ = '2.0.dev0'\n");
    desk.write("old/mylib/__init__.py", "__version__ = '1.9'\n");
    desk.write("toy.py", &ranged("{'mylib': '>=2'}"));
    let said = desk.offcheck(&format!("run {TOY} --baseline old"), 2);
    assert_has(&said, &["cannot drive mylib 1.9: use a release in the range >=2"]);
    desk.write("toy.py", &ranged("{'mylib': '2'}"));
    assert_has(&desk.offcheck(&format!("run {TOY}"), 3), &["`2` is not a range of versions"]);
}

#[test]
fn a_release_starts_without_the_optional_package_that_breaks_it() {
    let desk = Desk::new();
    let install = |folder: &str, name: &str, version: &str, source: &str| {
        desk.write(&format!("{folder}/{name}/__init__.py"), source);
        let info = format!("{folder}/{name}-{version}.dist-info");
        desk.write(&format!("{info}/METADATA"), &format!("Name: {name}\nVersion: {version}\n"));
        desk.write(&format!("{info}/top_level.txt"), name);
    };
    // The error does not pass through `newer`, and `harmless` is the last to be imported.
    let old = "import importlib.util\nif importlib.util.find_spec('newer'):\n    \
               import newer, harmless\n    newer.call(1)\n";
    install("cache/mylib-1.0", "mylib", "1.0", old);
    install("site", "mylib", "2.0", "");
    install("site", "newer", "1", "def call(): pass\n");
    install("site", "harmless", "1", "");
    desk.write("toy.py", &format!("import mylib\n{ADAPTER}    packages = ['mylib']\n"));
    let variables = format!("OFFCHECK_CACHE=cache PYTHONPATH={}", desk.path("site").display());
    let said = desk.offcheck(&format!("{variables} run {TOY} --cases 5 --baseline mylib==1.0"), 0);
    assert_has(&said, &["mylib 1.0 does not import beside your newer, so"]);
}

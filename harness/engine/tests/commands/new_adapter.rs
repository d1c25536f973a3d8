use crate::support::{ADAPTER, Desk, assert_has};

#[test]
fn the_template_is_copied_and_the_next_command_is_printed() {
    let desk = Desk::new();
    assert_has(&desk.offcheck("new-adapter 'my lib/'", 0), &["run 'my lib/adapter.py'"]);
    assert_has(&desk.read("my lib/adapter.py"), &["class ", "Adapter"]);
}

#[test]
fn nothing_is_overwritten() {
    let desk = Desk::new();
    assert_has(&desk.offcheck("new-adapter toy.py", 2), &["exists"]);
    assert_has(&desk.offcheck("new-adapter toy.txt", 2), &[".py"]);
    assert_eq!(desk.read("toy.py"), ADAPTER);
}

use proptest::{prelude::*, test_runner::RngSeed};
use rstest::rstest;

use crate::{
    case::{Capabilities, Case},
    source::generate,
};

const CASE: &str = r#"format = 1
modules = [
  { path = "a", kind = "linear" },
  { path = "block", kind = "module-list" },
  { path = "block.b", kind = "linear" },
  { path = "c", kind = "linear" },
]
tensors = [{ path = "c.scale", dtype = "bf16", role = "non-persistent" }]
ties = [["a.weight", "c.weight"]]
steps = [
  { op = "dispatch", map = { a = 0, "block.b" = "disk", c = 0 } },
  { op = "infer-map" },
]
"#;

#[rstest]
#[case::crlf("\n", "\r\n")]
#[case::byte_order_mark("format", "\u{feff}format")]
#[case::kind_in_capitals("\"linear\"", "\"Linear\"")]
#[case::kind_as_torch_names_it("module-list", "nn.ModuleList")]
#[case::underscores("infer-map", "INFER_MAP")]
#[case::dtype_as_torch_names_it("bf16", "torch.bfloat16")]
#[case::device_as_text("a = 0", "a = \"0\"")]
#[case::device_in_full("c = 0", "c = \"CUDA:0\"")]
#[case::disk_in_capitals("disk", "Disk")]
#[case::dotted_key_without_quotes("\"block.b\" =", "block.b =")]
fn other_spellings_give_the_same_case(#[case] from: &str, #[case] to: &str) {
    assert!(CASE.contains(from));
    assert_eq!(CASE.replace(from, to).parse::<Case>().unwrap(), CASE.parse::<Case>().unwrap());
}

#[rstest]
#[case(
    "\"c\", kind = \"linear\"",
    "\"c\", kind = \"liner\"",
    "line 6: unknown variant `liner`: did you mean `linear`?"
)]
#[case("\"c\", kind", "\"c\", knid", "line 6: unknown field `knid`: did you mean `kind`?")]
#[case("ties =", "tie =", "line 9: unknown field `tie`: did you mean `ties`?")]
#[case("infer-map", "infer-mop", "line 12: unknown variant `infer-mop`: did you mean `infer-map`?")]
#[case(", map =", ", mpa =", "line 11: unknown field `mpa`: did you mean `map`?")]
#[case("\"c.weight\"", "\"c.wieght\"", "line 9: there is no tensor `c.wieght`: did you mean `c.weight`?")]
#[case(
    "\"c.weight\"",
    "\"c.bias\"",
    "line 9: `a.weight` is a parameter f32[8, 8] but `c.bias` is a parameter f32[8]: give tied"
)]
#[case(
    "\"block.b\" =",
    "\"blokc.b\" =",
    "line 11: there is no module or tensor `blokc.b`: did you mean `block.b`?"
)]
#[case("\"disk\"", "\"dsk\"", "line 11: `dsk` is not a device")]
#[case(
    "{ op = \"infer-map\" }",
    "{ op = \"commit\", tensor = \"a.weight\" }",
    "line 12: `a.weight` is not checked out"
)]
#[case("\"infer-map\"", "\"offload\", preload = [\"Modle\"]", "line 12: no module has the class `Modle`")]
#[case("format = 1", "format = 2", "line 1: format 2 is newer than this offcheck")]
#[case("format = 1", "", "a case starts with the line `format = 1`")]
#[case("\"c\", kind = \"linear\"", "\"c\", same_as = \"\"", "line 3: a module contains itself")]
#[case("dtype = \"bf16\"", "shape = [4096, 4096]", "line 8: a tensor may have at most")]
#[case("]]", "]", "line 10: ")]
fn a_mistake_gets_its_line_and_a_way_out(#[case] from: &str, #[case] to: &str, #[case] message: &str) {
    let error = CASE.replace(from, to).parse::<Case>().unwrap_err().to_string();
    assert!(error.starts_with(message), "{error}");
}

#[test]
fn an_error_names_its_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("case.toml");
    std::fs::write(&file, CASE.replace("infer-map", "infer")).unwrap();
    assert!(Case::read(&file).unwrap_err().to_string().starts_with(&format!("{}:12: ", file.display())));
}

#[test]
fn a_mixture_of_experts_is_within_the_limits() {
    let modules: String = (0..50_000)
        .map(|n| format!("{{ path = \"layers.{}.experts.{n}\", kind = \"linear\" }},\n", n % 50))
        .collect();
    let case: Case =
        format!("format = 1\nmodules = [{modules}]\nsteps = [{{ op = 'offload' }}, {{ op = 'forward' }}]")
            .parse()
            .unwrap();
    assert_eq!(case.modules.len(), 50_000);
}

#[rstest]
#[case::deep(format!("{{ path = '{}', kind = 'linear' }}", ["a"; 100_000].join(".")), "at most 64 deep")]
#[case::doubling((1..60).map(|n| format!("{{ path = 'm{n}.x', same_as = 'm{}' }}, {{ path = 'm{n}.y', same_as = 'm{}' }}", n - 1, n - 1)).fold("{ path = 'm0' }".to_owned(), |all, more| all + "," + &more), "at most 1000000 paths")]
fn past_the_limits_a_case_is_refused_and_not_explored(#[case] modules: String, #[case] message: &str) {
    let error = format!("format = 1\nmodules = [{modules}]").parse::<Case>().unwrap_err().to_string();
    assert!(error.contains(message), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn writing_then_reading_changes_nothing(case in generate::cases(&Capabilities::everything(2))) {
        prop_assert_eq!(case.to_string().parse::<Case>().unwrap(), case);
    }

    /// Swapping words keeps the TOML valid, and so reaches the checks behind it.
    #[test]
    fn a_scrambled_case_is_refused_or_read_whole(
        case in generate::cases(&Capabilities::everything(2)),
        swaps in prop::collection::vec(any::<(prop::sample::Index, prop::sample::Index)>(), 1..4),
        noise in prop::option::weighted(0.2, "\\PC{0,4}"),
    ) {
        let text = case.to_string();
        let mut words: Vec<_> = text.split('"').map(str::to_owned).collect();
        for (to, from) in swaps {
            let (to, from) = (to.index(words.len()) | 1, from.index(words.len()) | 1);
            if to.max(from) < words.len() {
                words[to] = words[from].clone() + noise.as_deref().unwrap_or("");
            }
        }
        match words.join("\"").parse::<Case>() {
            Ok(case) => prop_assert_eq!(case.to_string().parse::<Case>().unwrap(), case),
            Err(error) => prop_assert!(error.to_string().starts_with("line "), "{}", error),
        }
    }
}

#[rstest]
#[case("", "", Ok("device = \"cuda:1\""))]
#[case("reuse = 'Immediate'", "", Ok("format = 1\nreuse = \"immediate\"\n"))]
#[case("", "reuse = 'immediate'", Err("unknown field `reuse`: it belongs at the top"))]
#[case("reuse = true", "", Err("line 2: `reuse` needs a word in quotes"))]
fn a_real_case_as_it_is_typed(#[case] top: &str, #[case] end: &str, #[case] read: Result<&str, &str>) {
    let layout = "layout = { way = 'map', map = { a = 2, b = 1, c = 'disk' } }";
    let text = format!("format = 1\n{top}\n[real]\n{layout}\n[real.model]\nsource = 'type:a'\n{end}");
    match (text.parse::<Case>(), read) {
        (Ok(case), Ok(part)) => assert!(case.to_string().contains(part), "{case}"),
        (Err(error), Err(part)) => assert!(error.to_string().contains(part), "{error}"),
        (other, _) => panic!("{other:?}"),
    }
}

use offcheck::Case;

use crate::support::{Desk, assert_has};

const MODEL: &str = "
import torch
from torch import nn

class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        print('building')
        self.embed, self.norm = nn.Embedding(50_000, 4096), nn.LayerNorm(4096)
        self.layers = nn.ModuleList([nn.Conv2d(64, 64, 3, bias=False).requires_grad_(False), self.norm, None])
        self.head = nn.Linear(4096, 50_000, bias=False)
        self.head.weight = self.table = self.embed.weight
        self.register_buffer('positions', torch.arange(512), persistent=False)
";

const CASE: &str = r#"
format = 1
modules = [
  { path = "", class = "Tiny" },
  { path = "embed", kind = "embedding" },
  { path = "norm", class = "LayerNorm" },
  { path = "layers", kind = "module-list" },
  { path = "layers.0", class = "Conv2d" },
  { path = "layers.1", same_as = "norm" },
  { path = "layers.2", none = true },
  { path = "head", kind = "linear", bias = false },
]
tensors = [
  { path = "table", shape = [8, 8] },
  { path = "positions", role = "non-persistent", dtype = "int64", shape = [8] },
  { path = "norm.weight", shape = [8] },
  { path = "norm.bias", shape = [8] },
  { path = "layers.0.weight", shape = [2, 2, 3, 3], frozen = true },
  { path = "layers.0.bias", none = true },
]
ties = [["table", "embed.weight", "head.weight"]]
steps = [{ op = "dispatch", map = { "" = "cpu", head = 0 } }, { op = "forward" }]
about = { title = "The tree of Tiny" }
"#;

#[test]
fn a_function_becomes_a_case_with_the_same_tree() {
    let desk = Desk::new();
    desk.write("model.py", MODEL);
    desk.offcheck(r#"import model.py:Tiny --map "{'': 'cpu', 'head': 0}" --out case.toml"#, 0);
    assert_eq!(desk.read("case.toml"), CASE.parse::<Case>().unwrap().to_string());
}

#[test]
fn bad_input_leaves_the_output_alone() {
    let desk = Desk::new();
    desk.write("case.toml", "mine");
    desk.write("model.py", &MODEL.replace("self.norm", "self.keys"));
    assert_has(&desk.offcheck("import model.py:Tiny --map '{oops' --out case.toml", 2), &["--map"]);
    assert_has(
        &desk.offcheck("import model:Tiny --out case.toml", 2),
        &["cannot be written as a case", "`keys`"],
    );
    assert_eq!(desk.read("case.toml"), "mine");
}

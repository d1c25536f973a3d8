//! GPT-2 (124M) as a module tree, with the names that `openai-community/gpt2` has in its checkpoint.

use std::path::Path;

use offcheck_reference::{Dispatch, Layout, Model, Module, Result, Target, Weight};
use tch::{Device, Kind, Tensor};

const VOCABULARY: i64 = 50_257;
const POSITIONS: i64 = 1024;
const WIDTH: i64 = 768;
const HEADS: i64 = 12;
const LAYERS: usize = 12;

/// "The capital of France is"
pub const PROMPT: [i64; 5] = [464, 3139, 286, 4881, 318];

/// Loads the checkpoint into a skeleton, with everything on `target`.
pub fn load(checkpoint: &Path, target: Target, folder: &Path) -> Result<Model> {
    let mut model = Model::new(skeleton(), Device::Cpu)?;
    let map = [(String::new(), target)].into();
    model.load(
        checkpoint,
        None,
        &Dispatch { map, layout: Layout::in_folder(folder), ..Dispatch::default() },
    )?;
    Ok(model)
}

/// The logits at each position.
pub fn logits(model: &Model, tokens: &[i64]) -> Result<Tensor> {
    Ok(model.forward(Tensor::from_slice(tokens))?.tensor()?.shallow_clone())
}

fn meta(shape: &[i64]) -> Weight {
    Weight::meta(Kind::Float, shape)
}

/// Calls a child that takes a tensor and returns one.
fn apply(call: &offcheck_reference::Call, child: &str, x: &Tensor) -> Result<Tensor> {
    Ok(call.child(child, x.shallow_clone())?.tensor()?.shallow_clone())
}

fn skeleton() -> Module {
    let tokens = meta(&[VOCABULARY, WIDTH]);
    let head = Module::new("Linear")
        .parameter("weight", tokens.clone())
        .forward(|call, args| Ok(args.tensor()?.f_linear::<Tensor>(&call.tensor("weight")?, None)?.into()));
    let blocks = (0..LAYERS).fold(Module::new("ModuleList"), |list, n| list.child(&n.to_string(), block()));
    Module::new("GPT2")
        .child("wte", embedding(tokens))
        .child("wpe", embedding(meta(&[POSITIONS, WIDTH])))
        .child("h", blocks)
        .child("ln_f", layer_norm())
        .child("lm_head", head)
        .forward(|call, args| {
            let tokens = args.tensor()?;
            let positions = Tensor::f_arange(tokens.size1()?, (Kind::Int64, tokens.device()))?;
            let mut x = apply(call, "wte", tokens)?.f_add(&apply(call, "wpe", &positions)?)?;
            for n in 0..LAYERS {
                x = apply(call, &format!("h.{n}"), &x)?;
            }
            call.child("lm_head", apply(call, "ln_f", &x)?)
        })
}

fn block() -> Module {
    Module::new("GPT2Block")
        .child("ln_1", layer_norm())
        .child("attn", attention())
        .child("ln_2", layer_norm())
        .child("mlp", mlp())
        .forward(|call, args| {
            let x = args.tensor()?;
            let x = x.f_add(&apply(call, "attn", &apply(call, "ln_1", x)?)?)?;
            Ok(x.f_add(&apply(call, "mlp", &apply(call, "ln_2", &x)?)?)?.into())
        })
}

fn attention() -> Module {
    let module = Module::new("GPT2Attention").child("c_attn", dense(WIDTH, 3 * WIDTH));
    module.child("c_proj", dense(WIDTH, WIDTH)).forward(|call, args| {
        let joined = apply(call, "c_attn", args.tensor()?)?;
        let length = joined.size()[0];
        let heads = joined.f_view([length, 3, HEADS, WIDTH / HEADS])?.f_permute([1, 2, 0, 3])?;
        let (query, key, value) = (heads.f_get(0)?, heads.f_get(1)?, heads.f_get(2)?);
        let scores =
            query.f_matmul(&key.f_transpose(1, 2)?)?.f_div_scalar(((WIDTH / HEADS) as f64).sqrt())?;
        let future = Tensor::f_ones([length, length], (Kind::Bool, joined.device()))?.f_triu(1)?;
        let weights = scores.f_masked_fill(&future, f64::NEG_INFINITY)?.f_softmax(-1, Kind::Float)?;
        call.child("c_proj", weights.f_matmul(&value)?.f_transpose(0, 1)?.f_reshape([length, WIDTH])?)
    })
}

fn mlp() -> Module {
    Module::new("GPT2MLP")
        .child("c_fc", dense(WIDTH, 4 * WIDTH))
        .child("c_proj", dense(4 * WIDTH, WIDTH))
        .forward(|call, args| call.child("c_proj", apply(call, "c_fc", args.tensor()?)?.f_gelu("tanh")?))
}

/// GPT-2 stores its linear layers transposed.
fn dense(inputs: i64, outputs: i64) -> Module {
    let module = Module::new("Conv1D").parameter("weight", meta(&[inputs, outputs]));
    module.parameter("bias", meta(&[outputs])).forward(|call, args| {
        Ok(call.tensor("bias")?.f_addmm(args.tensor()?, &call.tensor("weight")?)?.into())
    })
}

fn embedding(weight: Weight) -> Module {
    Module::new("Embedding")
        .parameter("weight", weight)
        .forward(|call, args| Ok(call.tensor("weight")?.f_index_select(0, args.tensor()?)?.into()))
}

fn layer_norm() -> Module {
    let module = Module::new("LayerNorm").parameter("weight", meta(&[WIDTH]));
    module.parameter("bias", meta(&[WIDTH])).forward(|call, args| {
        let (weight, bias) = (call.optional("weight")?, call.optional("bias")?);
        Ok(args.tensor()?.f_layer_norm([WIDTH], weight, bias, 1e-5, false)?.into())
    })
}

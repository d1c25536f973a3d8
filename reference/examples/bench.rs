//! Measures the reference, each figure beside its baseline. Linux only, as it reads `/proc`.
//!
//! `cargo run --release -p offcheck-reference --example bench -- model.safetensors`
//!
//! Stores go under `TMPDIR`. Memory is measured in child processes, so that no figure gains from
//! pages that an earlier one freed.

#[path = "support/gpt2.rs"]
mod gpt2;

use std::{
    env, fs,
    path::Path,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use offcheck_reference::{Dispatch, Layout, Model, Module, Target, Tier, Weight};
use tch::{Device, Kind, Tensor};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SMALL: usize = 1_000;
const LARGE: usize = 10_000;
const REPEATS: usize = 31;
const LIVES: usize = 5;
const MIB: f64 = (1 << 20) as f64;

fn main() -> Result<()> {
    tch::set_num_threads(1);
    let folder = tempfile::tempdir()?;
    let arguments: Vec<_> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--child-gpt2", checkpoint] => gpt2_memory(checkpoint.as_ref(), folder.path()),
        ["--child-life", modules] => life(modules.parse()?, folder.path()),
        [checkpoint] => report(checkpoint, folder.path()),
        _ => Err("give the path of openai-community/gpt2's model.safetensors".into()),
    }
}

fn report(checkpoint: &str, folder: &Path) -> Result<()> {
    let row = |what: &str, unit: &str, [measured, baseline]: [f64; 2]| {
        let ratio = measured / baseline;
        println!("{what:<62} {measured:>9.2} / {baseline:>8.2} {unit:<3} = {ratio:.2}");
    };
    row("GPT-2, one token: on disk / resident", "ms", forward_times(checkpoint.as_ref(), folder)?);
    let [running, loading, largest] = child(&["--child-gpt2", checkpoint])?;
    row("GPT-2 on disk: peak anonymous memory / largest scope", "MiB", [running, largest]);
    row("the same while its checkpoint is loaded", "MiB", [loading, largest]);
    row("commit of 256 bytes to disk: 10,000 / 10 modules", "ms", commit_times(folder)?);
    let ([large_time, large_memory], [small_time, small_memory]) = (median_life(LARGE)?, median_life(SMALL)?);
    row("a model's whole life: 10,000 / 1,000 modules", "ms", [large_time, small_time]);
    row("its peak anonymous memory: 10,000 / 1,000 modules", "MiB", [large_memory, small_memory]);
    Ok(())
}

/// The time and memory of the run that took the median time.
fn median_life(modules: usize) -> Result<[f64; 2]> {
    let runs = (0..LIVES).map(|_| child(&["--child-life", &modules.to_string()]));
    let mut runs = runs.collect::<Result<Vec<[f64; 2]>>>()?;
    runs.sort_by(|a, b| a[0].total_cmp(&b[0]));
    Ok(runs[LIVES / 2])
}

/// The numbers that this program prints when run with these arguments.
fn child<const N: usize>(arguments: &[&str]) -> Result<[f64; N]> {
    let output = Command::new(env::current_exe()?).args(arguments).output()?;
    let numbers: Vec<f64> =
        String::from_utf8(output.stdout)?.split_whitespace().flat_map(str::parse).collect();
    Ok(numbers.try_into().map_err(|_| String::from_utf8_lossy(&output.stderr))?)
}

/// The median time of `work(0)` and of `work(1)`. They take turns, so that noise hits both alike.
fn medians(mut work: impl FnMut(usize) -> Result<()>) -> Result<[f64; 2]> {
    let mut times = [Vec::new(), Vec::new()];
    for which in [0, 1].repeat(REPEATS) {
        let start = Instant::now();
        work(which)?;
        times[which].push(start.elapsed());
    }
    Ok(times.map(|mut times| times.select_nth_unstable(REPEATS / 2).1.as_secs_f64() * 1e3))
}

fn anonymous_mib() -> f64 {
    let status = fs::read_to_string("/proc/self/status").expect("Linux has /proc");
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).expect("Linux reports RssAnon");
    line.trim_end_matches("kB").trim().parse::<f64>().expect("RssAnon is a number") / 1024.0
}

/// The most anonymous memory above `idle` that is seen while `work` runs. The kernel
/// keeps no such peak, so it is sampled every millisecond.
fn peak_mib<T>(idle: f64, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let sampler = scope.spawn(|| {
            let mut peak = idle;
            while !done.load(Relaxed) {
                peak = peak.max(anonymous_mib());
                thread::sleep(Duration::from_millis(1));
            }
            peak - idle
        });
        let result = work();
        done.store(true, Relaxed);
        Ok((result?, sampler.join().expect("the sampler does not panic")))
    })
}

fn forward_times(checkpoint: &Path, folder: &Path) -> Result<[f64; 2]> {
    let models =
        [gpt2::load(checkpoint, Target::Disk, folder)?, gpt2::load(checkpoint, Target::CPU, folder)?];
    medians(|which| Ok(gpt2::logits(&models[which], &gpt2::PROMPT[..1]).map(drop)?))
}

/// Prints the peak of the forwards, above the process as it was before the load, and that of the load.
fn gpt2_memory(checkpoint: &Path, folder: &Path) -> Result<()> {
    let idle = anonymous_mib();
    let (model, loading) = peak_mib(idle, || Ok(gpt2::load(checkpoint, Target::Disk, folder)?))?;
    let forward = |_| gpt2::logits(&model, &gpt2::PROMPT[..1]).map(drop);
    let ((), running) = peak_mib(idle, || Ok((0..5).try_for_each(forward)?))?;
    println!("{running} {loading} {}", model.tensor("wte.weight")?.meta().bytes() as f64 / MIB);
    Ok(())
}

fn chain(modules: usize) -> Result<Model> {
    let layer = || {
        Module::new("Linear")
            .parameter("weight", Weight::new(Tensor::eye(8, (Kind::Float, Device::Cpu))))
            .forward(|call, args| Ok(args.tensor()?.f_matmul(&call.tensor("weight")?)?.into()))
    };
    let root = (0..modules).fold(Module::new("Sequential"), |root, n| root.child(&n.to_string(), layer()));
    let root = root.forward(|call, args| {
        let input = args.tensor()?.shallow_clone().into();
        call.module().children().try_fold(input, |x, (name, _)| call.child(name, x))
    });
    Ok(Model::new(root, Device::Cpu)?)
}

fn commit_times(folder: &Path) -> Result<[f64; 2]> {
    let mut models = [chain(LARGE)?, chain(10)?];
    for model in &mut models {
        model.offload("", Tier::Disk, Device::Cpu, &Layout::in_folder(folder))?;
    }
    medians(|which| {
        let (mut transaction, value) = models[which].checkout("5.weight")?;
        Ok(models[which].commit(&mut transaction, &value)?)
    })
}

/// Builds, plans, dispatches half to disk, runs, validates, infers, edits, copies, saves and removes.
fn life(modules: usize, folder: &Path) -> Result<()> {
    let input = || Tensor::ones([2, 8], (Kind::Float, Device::Cpu));
    // libtorch's first calls set things up, which would flatter the ratio.
    chain(1)?.forward(input())?;
    let start = Instant::now();
    let ((), peak) = peak_mib(anonymous_mib(), || {
        let mut model = chain(modules)?;
        let half = model.tensors().map(|tensor| tensor.meta().bytes()).sum::<u64>() / 2;
        let map = model.plan(&[(Device::Cpu, half)], &[], None)?;
        model.dispatch(&Dispatch { map, layout: Layout::in_folder(folder), ..Dispatch::default() })?;
        model.forward(input())?;
        model.validate()?;
        model.check_map(&model.infer_map())?;
        model.delete_module(&(modules - 1).to_string())?;
        model.deep_copy()?.save(folder, None)?;
        Ok(model.remove_offload()?)
    })?;
    println!("{} {peak}", start.elapsed().as_secs_f64() * 1e3);
    Ok(())
}

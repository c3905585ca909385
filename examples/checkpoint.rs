//! Stops a training run, saves all of its state in one safetensors file with no pickle, and resumes
//! it to the very same result.
//!
//! ```sh
//! cargo run --example checkpoint
//! ```

use std::error::Error;

use tensorfile::tree::Tree;
use tensorfile::{SaveOptions, Store, TensorRef};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const TARGET: [f32; 4] = [1.0, -2.0, 3.0, -4.0];

/// Gradient descent with momentum towards [`TARGET`], through noise.
#[derive(Debug, PartialEq)]
struct Run {
    weights: Vec<f32>,
    momentum: Vec<f32>,
    step: u64,
    best_loss: f64,
    random_state: u128,
}

impl Run {
    fn new() -> Self {
        let zeros = vec![0.0; TARGET.len()];
        let (weights, momentum) = (zeros.clone(), zeros);
        Self { weights, momentum, step: 0, best_loss: f64::INFINITY, random_state: 1 }
    }

    fn train_until(&mut self, last_step: u64) {
        while self.step < last_step {
            let mut loss = 0.0;
            for (i, target) in TARGET.iter().enumerate() {
                let gradient = self.weights[i] - target + self.noise();
                self.momentum[i] = 0.9 * self.momentum[i] + gradient;
                self.weights[i] -= 0.01 * self.momentum[i];
                loss += f64::from(gradient * gradient);
            }
            self.best_loss = self.best_loss.min(loss);
            self.step += 1;
        }
    }

    fn noise(&mut self) -> f32 {
        self.random_state = self.random_state.wrapping_mul(0xda94_2042_e4dd_58b5);
        (self.random_state >> 120) as f32 / 2560.0 - 0.05
    }

    /// The tree borrows the weights; nothing is copied until it is written.
    fn to_tree(&self) -> Result<Tree<'_>> {
        let weights = TensorRef::from_slice(&self.weights, &[TARGET.len()])?;
        let momentum = TensorRef::from_slice(&self.momentum, &[TARGET.len()])?;
        Ok(Tree::from([
            ("model", Tree::from([("weights", weights)])),
            ("optimizer", Tree::from([(0, Tree::from([("momentum", momentum)]))])),
            ("step", self.step.into()),
            ("best_loss", self.best_loss.into()),
            ("random_state", self.random_state.into()),
        ]))
    }

    fn from_tree(tree: &Tree<'_>) -> Option<Self> {
        let floats = |leaf: &Tree<'_>| leaf.as_tensor()?.to_vec().ok();
        Some(Self {
            weights: floats(tree.get("model")?.get("weights")?)?,
            momentum: floats(tree.get("optimizer")?.get(0)?.get("momentum")?)?,
            step: tree.get("step")?.as_int()?,
            best_loss: tree.get("best_loss")?.as_float()?,
            random_state: tree.get("random_state")?.as_int()?,
        })
    }
}

fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("checkpoint.safetensors");

    let mut run = Run::new();
    run.train_until(50);
    SaveOptions::new().save_tree(&path, &run.to_tree()?)?;
    run.train_until(100);

    let store = Store::open_unmapped(&path)?;
    let tree = store.tree()?;
    println!("any reader sees {:?}", store.names().collect::<Vec<_>>());
    println!("the tree is {tree:#?}");
    let mut resumed = Run::from_tree(&tree).ok_or("the file is not a checkpoint of this run")?;
    resumed.train_until(100);

    assert_eq!(resumed, run);
    println!("the resumed run ends as the unbroken one does, at {:?}", resumed.weights);
    Ok(())
}

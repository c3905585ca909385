//! Which tensors transformers ties, as far as their names tell.

/// What models call the module of their token embedding. T5's and BART's others refer to the first.
const EMBEDDINGS: &[&str] = &[
    "shared",
    "embed_tokens",
    "wte",
    "word_embeddings",
    "word_embedding",
    "tok_embeddings",
    "tokens_embed",
    "embed_in",
    "embeddings",
];

/// The name of the module whose weight this is.
fn module(name: &str) -> Option<&str> {
    name.strip_suffix(".weight")?.rsplit('.').next()
}

pub(crate) fn is_embedding(name: &str) -> bool {
    module(name).is_some_and(|module| EMBEDDINGS.contains(&module))
}

/// Whether this is of an output layer, which transformers fills in from what it is tied to.
pub(crate) fn is_output(name: &str) -> bool {
    module(name) == Some("lm_head") || name.ends_with("decoder.bias")
}

/// Whether tied tensors of these names are what `tie_word_embeddings` declares.
pub(crate) fn is_embedding_tie<'n>(mut names: impl Iterator<Item = &'n str>) -> bool {
    names.any(|name| is_embedding(name) || is_output(name))
}

/// Of the names of tied tensors, the one with the lowest rank is stored.
pub(crate) fn rank(name: &str) -> usize {
    let embedding = EMBEDDINGS.iter().position(|&known| module(name) == Some(known));
    embedding.unwrap_or(EMBEDDINGS.len() + usize::from(is_output(name)))
}

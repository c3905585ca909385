//! The types of GGUF's standard keys, as gguf-py writes them and llama.cpp demands them.

use crate::format::ValueKind::{self, Bool, F32, I32, String, U8, U32};

/// How many values a key has.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Count {
    One,
    Many,
    /// One for the model, or one for each layer.
    Either,
}

/// The type of a standard key's value, or of its elements.
pub(super) fn standard_type(key: &str, architecture: Option<&str>) -> Option<(ValueKind, Count)> {
    let is_key = |known: &str| match (known.strip_prefix('*'), known.split_once('#')) {
        (Some(rest), _) => architecture.and_then(|name| key.strip_prefix(name)) == Some(rest),
        (_, Some((before, after))) => {
            let number = key.strip_prefix(before).and_then(|rest| rest.strip_suffix(after));
            number.is_some_and(|number| number.parse::<u32>().is_ok())
        }
        _ => key == known,
    };
    let row = KEYS.iter().find(|(_, _, keys)| keys.split_whitespace().any(is_key));
    row.map(|&(kind, count, _)| (kind, count))
}

/// `*` stands for the model's architecture, and `#` for a number.
#[rustfmt::skip]
const KEYS: &[(ValueKind, Count, &str)] = &[
    (Bool, Count::One, "
        *.attention.causal *.expert_weights_norm *.rope.scaling.finetuned *.ssm.dt_b_c_rms
        *.swin_norm *.use_parallel_residual clip.has_audio_encoder clip.has_vision_encoder
        clip.use_gelu clip.use_silu diffusion.shift_logits tokenizer.ggml.add_bos_token
        tokenizer.ggml.add_eos_token tokenizer.ggml.add_sep_token tokenizer.ggml.add_space_prefix
        tokenizer.ggml.remove_extra_whitespaces
    "),
    (F32, Count::One, "
        *.attention.clamp_kqv *.attention.group_norm_epsilon *.attention.layer_norm_epsilon
        *.attention.layer_norm_rms_epsilon *.attention.max_alibi_bias *.attention.output_scale
        *.attention.scale *.attention.temperature_scale *.attn_logit_softcapping *.embedding_scale
        *.expert_group_scale *.expert_weights_scale *.final_logit_softcapping *.logit_scale
        *.residual_scale *.rope.freq_base *.rope.freq_base_swa *.rope.scaling.alpha
        *.rope.scaling.attn_factor *.rope.scaling.factor *.rope.scaling.yarn_attn_factor
        *.rope.scaling.yarn_beta_fast *.rope.scaling.yarn_beta_slow *.rope.scaling.yarn_ext_factor
        *.rope.scaling.yarn_log_multiplier *.router_logit_softcapping
        clip.audio.attention.layer_norm_epsilon clip.vision.attention.layer_norm_epsilon
        general.sampling.min_p general.sampling.mirostat_eta general.sampling.mirostat_tau
        general.sampling.penalty_repeat general.sampling.temp general.sampling.top_p
        general.sampling.xtc_probability general.sampling.xtc_threshold
    "),
    (I32, Count::One, "
        general.sampling.mirostat general.sampling.penalty_last_n general.sampling.top_k
    "),
    (String, Count::One, "
        *.rope.scaling.type *.tensor_data_layout clip.audio.projector_type clip.projector_type
        clip.vision.projector_type general.architecture general.author general.base_model.#.author
        general.base_model.#.description general.base_model.#.doi general.base_model.#.name
        general.base_model.#.organization general.base_model.#.repo_url general.base_model.#.url
        general.base_model.#.uuid general.base_model.#.version general.basename
        general.dataset.#.author general.dataset.#.description general.dataset.#.doi
        general.dataset.#.name general.dataset.#.organization general.dataset.#.repo_url
        general.dataset.#.url general.dataset.#.uuid general.dataset.#.version general.description
        general.doi general.finetune general.license general.license.link general.license.name
        general.name general.organization general.quantized_by general.repo_url
        general.sampling.sequence general.size_label general.source.doi general.source.repo_url
        general.source.url general.source.uuid general.type general.url general.uuid general.version
        tokenizer.chat_template tokenizer.ggml.model tokenizer.ggml.pre
    "),
    (U32, Count::One, "
        *.altup.active_idx *.altup.num_inputs *.attention.decay_lora_rank *.attention.gate_lora_rank
        *.attention.group_norm_groups *.attention.iclr_lora_rank *.attention.indexer.head_count
        *.attention.indexer.key_length *.attention.indexer.top_k *.attention.key_length
        *.attention.key_length_mla *.attention.key_length_swa *.attention.kv_lora_rank
        *.attention.q_lora_rank *.attention.relative_buckets_count *.attention.shared_kv_layers
        *.attention.sliding_window *.attention.temperature_length *.attention.value_length
        *.attention.value_length_mla *.attention.value_length_swa
        *.attention.value_residual_mix_lora_rank *.block_count *.context_length
        *.convnext.block_count *.convnext.embedding_length *.decoder_block_count
        *.decoder_start_token_id *.embedding_length *.embedding_length_out
        *.embedding_length_per_layer_input *.expert_chunk_feed_forward_length *.expert_count
        *.expert_feed_forward_length *.expert_gating_func *.expert_group_count
        *.expert_group_used_count *.expert_shared_count *.expert_shared_feed_forward_length
        *.expert_used_count *.experts_per_group *.features_length *.full_attention_interval
        *.interleave_moe_layer_step *.kda.head_dim *.leading_dense_block_count *.moe_every_n_layers
        *.moe_latent_size *.n_deepstack_layers *.nextn_predict_layers *.pooling_type
        *.posnet.block_count *.posnet.embedding_length *.rescale_every_n_layers
        *.rope.dimension_count *.rope.dimension_count_swa *.rope.scaling.original_context_length
        *.shortconv.l_cache *.ssm.conv_kernel *.ssm.group_count *.ssm.inner_size *.ssm.state_size
        *.ssm.time_step_rank *.time_decay_extra_dim *.time_mix_extra_dim *.token_shift_count
        *.vocab_size *.wkv.head_size clip.audio.attention.head_count clip.audio.block_count
        clip.audio.chunk_size clip.audio.conv_kernel_size clip.audio.embedding_length
        clip.audio.feed_forward_length clip.audio.max_pos_emb clip.audio.num_mel_bins
        clip.audio.projection_dim clip.audio.projector.downsample_rate
        clip.audio.projector.head_count clip.audio.projector.stack_factor
        clip.audio.projector.window_size clip.vision.attention.head_count clip.vision.block_count
        clip.vision.embedding_length clip.vision.feed_forward_length clip.vision.image_max_pixels
        clip.vision.image_min_pixels clip.vision.image_size clip.vision.n_wa_pattern
        clip.vision.patch_size clip.vision.preproc_image_size clip.vision.preproc_max_tiles
        clip.vision.preproc_min_tiles clip.vision.projection_dim clip.vision.projector.scale_factor
        clip.vision.sam.block_count clip.vision.sam.embedding_length clip.vision.sam.head_count
        clip.vision.spatial_merge_size clip.vision.window_size general.alignment
        general.base_model.count general.dataset.count general.file_type
        general.quantization_version tokenizer.ggml.bos_token_id tokenizer.ggml.eom_token_id
        tokenizer.ggml.eos_token_id tokenizer.ggml.eot_token_id tokenizer.ggml.fim_mid_token_id
        tokenizer.ggml.fim_pad_token_id tokenizer.ggml.fim_pre_token_id
        tokenizer.ggml.fim_rep_token_id tokenizer.ggml.fim_sep_token_id
        tokenizer.ggml.fim_suf_token_id tokenizer.ggml.mask_token_id tokenizer.ggml.middle_token_id
        tokenizer.ggml.padding_token_id tokenizer.ggml.prefix_token_id
        tokenizer.ggml.seperator_token_id tokenizer.ggml.suffix_token_id
        tokenizer.ggml.token_type_count tokenizer.ggml.unknown_token_id
    "),
    (U32, Count::Either, "
        *.attention.head_count *.attention.head_count_kv *.attention.sliding_window_pattern
        *.feed_forward_length
    "),
    (Bool, Count::Many, "
        clip.vision.is_deepstack_layers
    "),
    (F32, Count::Many, "
        *.activation_sparsity_scale *.swiglu_clamp_exp *.swiglu_clamp_shexp clip.vision.image_mean
        clip.vision.image_std tokenizer.ggml.scores xielu.alpha_n xielu.alpha_p xielu.beta xielu.eps
    "),
    (I32, Count::Many, "
        *.rope.dimension_sections clip.vision.wa_layer_indexes tokenizer.ggml.token_type
    "),
    (String, Count::Many, "
        *.classifier.output_labels general.languages general.tags tokenizer.chat_templates
        tokenizer.ggml.merges tokenizer.ggml.tokens
    "),
    (U8, Count::Many, "
        tokenizer.ggml.precompiled_charsmap
    "),
];

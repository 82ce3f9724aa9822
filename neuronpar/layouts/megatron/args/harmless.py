"""The settings of Megatron-LM, Megatron-Core and Megatron-Bridge that a conversion can pass over."""

from __future__ import annotations

# Whole groups that concern only how a model is trained, run, logged or saved.
_RUNNING_GROUPS = """
    adam_ async_ ckpt_ cpu_offloading cuda_graph_ dataloader_ ddp_ dist_ckpt_ eval_ exit_ fault_injector_ fim_
    flight_recorder_ freeze_ fsdp_ grpo_ inference_ inprocess_ langrl_ lion_ log_ logits_load_ logits_save_
    lr_ megatron_fsdp_ moe_hybridep_ moe_paged_stash moe_routing_trace_ muon_ nccl_ non_persistent_
    one_logger_ optimizer_ otel_ overlap_ profile pytorch_profiler_ recompute_ rl_ save_ sft_ straggler_
    tensorboard_ tiktoken_ tokenizer_ tp_comm_ triton_autotune_ wandb_
"""
# Groups that describe parts which show as tensors of their own, or which one of `known`'s settings switches on.
_PART_GROUPS = """
    bert_ biencoder_ csa_ dino_ dsa_ gdn_ gdp_ ict_ mamba_ mhc_ mtp_ retriever_ retro_ vision_ wide_residual_
"""
# The same for single settings, and those that Megatron-Core's GPTModel never reads.
_PARTS = """
    add_decoder add_encoder add_position_embedding conv_bias d_conv decoder_num_layers
    deepstack_visual_indexes encoder_num_layers expand falconh1_ratio hash_moe_vocab_size hf_text_config
    image_token_id img_h img_w in_channels is_vision_language linear_attention_freq linear_conv_kernel_dim
    linear_cp_layout linear_cp_mode linear_key_head_dim linear_num_key_heads linear_num_value_heads
    linear_value_head_dim mm_tokens_per_image moe_shortcut_disable_mtp moe_shortcut_parallel
    moe_shortcut_post_norm moe_use_norm_before_up_proj mrope_section mup_attn_scale_power mup_base_head_dim
    mup_base_hidden_size mup_width_mult num_channels num_classes num_position_embeddings openai_gelu
    out_hidden_size output_projection_groups output_projection_lora_rank patch_dim patch_size
    relative_attention_max_distance relative_attention_num_buckets rmsnorm spatial_merge_size
    swin_backbone_type temporal_patch_size use_attention use_mamba use_mlp use_rotary_position_embeddings
    video_token_id
"""
# These decide the names, shapes or types of tensors, which are checked themselves.
_SHOWN = """
    dense_grouped_gemm gated_linear_unit hetereogenous_dist_checkpoint heterogeneous_block_specs
    make_vocab_size_divisible_by mla_down_proj_fusion modelopt_enabled moe_grouped_gemm
    moe_single_grouped_bias moe_single_grouped_weight moe_use_legacy_grouped_gemm pad_vocab_size
    padded_vocab_size params_dtype restore_modelopt_state share_embeddings_and_output_weights should_pad_vocab
    transformations transformer_impl use_grouped_gemm_for_dense_mlp use_grouped_gemm_for_shared_expert
    use_legacy_models use_transformer_engine_full_layer_spec vocab_extra_ids vocab_size
"""
# Data, optimizer, precision, parallelism, kernels, logging and a run's progress.
_RUNNING = """
    account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split
    accumulate_allreduce_grads_in_fp32 activation_func_fp8_input_store activation_offload_fraction
    adlr_autoresume adlr_autoresume_interval align_grad_reduce align_param_gather allow_ambiguous_pad_tokens
    app_tag_run_name app_tag_run_version apply_query_key_layer_scaling apply_rope_fusion
    apply_wd_to_qk_layernorm attention_backend attention_cp_layout attention_dropout attention_softmax_in_fp32
    auto_detect_ckpt_format autocast_dtype barrier_with_L1_time batch_invariant_backend
    batch_invariant_collective batch_invariant_mode batch_invariant_peer_tp_size batch_p2p_comm batch_p2p_sync
    batch_parallel_size batch_size bf16 bias_activation_fusion bias_dropout_add_fusion bias_dropout_fusion
    bias_swiglu_fusion block_data_path bos_token_id builder cache_mla_latents calc_ft_timeouts
    calculate_per_token_loss chat_template check_for_large_grads check_for_nan_in_loss
    check_for_nan_in_loss_and_grad check_for_spiky_loss check_optimizer_step_success
    check_weight_hash_across_dp_replicas_interval checkpoint_activations classes_fraction clip_grad
    clone_scatter_output_in_embedding config_logger_dir consumed_train_bins consumed_train_samples
    consumed_valid_samples context_parallel_size coordinator_host cp_comm_type create_all_gather_group
    create_attention_mask_in_dataloader create_separate_param_all_gather_groups cross_entropy_fusion_impl
    cross_entropy_loss_fusion cross_entropy_mxfp8_grad curr_iteration data_args_path data_cache_path
    data_parallel_random_init data_parallel_sharding_strategy data_parallel_size data_path
    data_per_class_fraction data_sharding deallocate_pipeline_outputs decode_only_cuda_graphs
    decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers decoder_seq_length decoupled_lr
    decoupled_min_lr decrease_batch_size_if_needed defer_embedding_wgrad_compute
    delay_offload_until_cuda_graph delay_wgrad_compute delta_offload_bytes_across_pp_ranks
    deprecated_use_mcore_models deterministic_mode disable_bf16_reduced_precision_matmul
    disable_chunked_prefill disable_jit_fuser disable_mamba_mem_eff_path disable_msc_deprecated
    disable_parameter_transpose_cache disable_straggler_on_startup disable_symmetric_registration
    disagg_kv_transport_backend distill_submodule distrib_optim_fully_reshardable_mem_efficient
    distribute_saved_activations distributed_backend distributed_timeout_minutes
    distributed_timeout_seconds_after_init do_test do_train do_valid dump_param_to_param_group_map
    dynamic_context_parallel embedding_init_method embedding_init_method_std embedding_min_norm embedding_path
    empty_unused_memory_level enable_autocast enable_chunked_prefill enable_cuda_graph enable_experimental
    enable_ft_package enable_full_sharding_in_hsdp enable_gloo_process_groups enable_msc enable_one_logger
    encoder_pipeline_model_parallel_size encoder_seq_length encoder_tensor_model_parallel_size
    end_weight_decay eod_mask_loss eos_token_id ep_overlap_early_attn_memory_release error_injection_rate
    error_injection_type evidence_data_path exp_avg_dtype exp_avg_sq_dtype
    experimental_attention_variant_loss_scale_func expert_data_parallel_sharding_strategy
    expert_gtp_weight_remat_size expert_model_parallel_size expert_num_distributed_optimizer_instances
    expert_outer_dp_sharding_strategy expert_tensor_parallel_num_weight_shards expert_tensor_parallel_size
    external_cuda_graph external_gpu_device_mapping extra_checkpoint_metadata fake_process_group
    filter_warnings finalize_model_grads_func fine_grained_activation_offloading
    fine_grained_offloading_buffer_size_gib fine_grained_offloading_max_inflight_offloads finetune
    first_last_layers_bf16 flash_attention_version flash_decode fp16 fp16_lm_cross_entropy
    fp32_residual_connection fp4 fp4_param fp4_param_gather fp4_quantizer_factory fp4_recipe fp4_recipe_attrs
    fp8 fp8_amax_compute_algo fp8_amax_history_len fp8_dot_product_attention fp8_interval fp8_margin
    fp8_multi_head_attention fp8_output_proj fp8_param fp8_param_gather fp8_quantizer_factory fp8_recipe
    fp8_recipe_attrs fp8_wgrad ft_num_warmup_iters full_validation fully_parallel_load fully_parallel_save
    fused_residual_rmsnorm fused_single_qkv_rope generation_config global_batch_size gpu_sniff_test_interval
    grad_reduce_in_bf16 grad_scale_func grad_sync_func gradient_accumulation_fusion gradient_reduce_div_fusion
    gtp_expert_remat_nccl_ub gtp_remat_nccl_ub gtp_remat_num_sequence_shards gtp_remat_opt_in_modules
    gtp_remat_reduce_scatter_with_fp32_accumulation gtp_weight_remat_size head_lr_mult hf_model_id
    hf_model_revision hf_model_text_only hfsdp_param_gather_overlap hidden_dropout
    hierarchical_context_parallel_sizes high_priority_a2a_comm_stream high_priority_stream_groups host
    hybrid_context_parallel hysteresis indexer_batch_size indexer_log_interval init_method init_method_std
    init_method_xavier_uniform init_model_with_meta_device initial_loss_scale initialize_socket_comms
    iter_per_epoch iteration iterations_to_skip kd_config keep_fp8_transpose_cache
    keep_fp8_transpose_cache_when_using_custom_fsdp keep_mtp_in_bf16 kitchen_attention_backend
    kitchen_config_file kitchen_recipe_number kv_cache_management_mode layer_wise_param_layout lazy_mpu_init
    legacy_tokenizer load load_main_params_from_ckpt load_model_opt_format load_optim load_rng local_rank
    logging_level logit_dtype loss_scale loss_scale_window lr main_grads_dtype main_params_dtype manual_gc
    manual_gc_eval manual_gc_interval mask_factor mask_prob mask_type masked_softmax_fusion
    max_seq_length_per_sample max_seqlen_per_cp_rank max_seqlen_per_dp_cp_rank max_steps max_tokens_to_oom
    memory_efficient_layer_norm memory_keys memory_snapshot_path merge_file metadata_path micro_batch_size
    microbatch_group_size_per_vp_stage mid_level_dataset_surplus min_dynamic_context_parallel_size
    min_loss_scale min_lr min_offloaded_tensor_size mla_proj_use_quantization mlp_chunks_for_prefill
    mlp_chunks_for_training mmap_bin_files mock_data model_parallel_size model_type modules_to_filter
    moe_aux_loss_coeff moe_combine_bwd_dtype moe_deepep_num_sms moe_dispatch_fwd_dtype moe_enable_deepep
    moe_enable_routing_replay moe_ep_invariant_combine moe_expert_capacity_factor
    moe_expert_rank_capacity_factor moe_extended_tp moe_flex_dispatcher_backend moe_flex_dispatcher_num_sms
    moe_grad_scale_func moe_input_jitter_eps moe_layer_recompute moe_megakernel_backend
    moe_megakernel_backend_config moe_ncclep_static_shape moe_ncclep_zero_copy
    moe_pad_expert_input_to_capacity moe_pad_experts_for_cuda_graph_inference moe_per_layer_logging
    moe_permute_fusion moe_permute_fusion_into_hybridep moe_router_aux_loss_fusion moe_router_bias_update_rate
    moe_router_dtype moe_router_fusion moe_router_padding_for_fp8 moe_router_padding_for_quantization
    moe_router_qb_num_bins moe_router_quantile_balancing_ema moe_router_quantile_balancing_estimation_scope
    moe_router_skip_muon moe_shared_expert_overlap moe_token_dispatcher_type moe_token_drop_policy
    moe_token_dropping moe_training_matches_inference moe_upcycling_granularity moe_use_grouped_tensor
    moe_use_upcycling moe_virtual_expert_load_balance moe_z_loss_coeff most_recent_k multiple_validation_sets
    no_load_optim no_load_rng no_persist_layer_norm no_save_optim no_save_rng no_sync_func
    no_weight_decay_cond_type null_tokenizer_eod_id null_tokenizer_pad_id num_dataset_builder_threads
    num_distributed_optimizer_instances num_floating_point_operations_so_far num_layers_at_end_in_bf16
    num_layers_at_start_in_bf16 num_layers_per_virtual_pipeline_stage
    num_microbatches_with_partial_activation_checkpoints num_speculative_tokens
    num_virtual_stages_per_pipeline_rank num_workers nvtx_ranges object_storage_cache_path offload_modules
    offset_sampling_seed_by_dp_rank onnx_safe optimizer outer_dp_sharding_strategy output_bert_embeddings
    output_layer_init_method override_ckpt_iteration override_opt_param_scheduler pad_packed_seq_alignment
    parallel_output param_sync_func per_dataset_sequences_path per_split_data_args_path perform_initialization
    perform_rl_step persist_layer_norm persistent_workers phase_transition_iterations pin_cpu_grads
    pin_cpu_params pin_memory pipeline_dtype pipeline_model_parallel_comm_backend
    pipeline_model_parallel_layout pipeline_model_parallel_size pipeline_model_parallel_split_rank
    post_wrap_hooks pre_wrap_hooks pretrained_checkpoint qk_clip qk_clip_alpha qk_clip_threshold quant_recipe
    query_in_block_prob rampup_batch_size rank record_memory_history record_shapes refit_execution_batch_bytes
    refit_method replication replication_factor replication_jump rerun_mode reset_attention_mask
    reset_position_ids residual_stream_recompute_num_layers result_rejected_tracker_filename return_dict
    reuse_grad_buf_for_mxfp8_param_ag rmsnorm_impl rmsnorm_weight_decay_mult run_workload_inspector_server
    runtime_time_unit s3_cache_path sample_rate save scatter_embedding_sequence_parallel
    scatter_gather_tensors_in_pipeline seed seq_length sequence_packing_scheduler sequence_parallel
    set_level_for_all_loggers sft sgd_momentum sharp_enabled_group short_seq_prob
    skip_sync_grad_norm_across_mp skip_train skipped_train_samples special_tokens spiky_loss_factor split
    standalone_embedding_stage start_eval_at_iter start_weight_decay static_kv_memory_pointers
    step_batch_size_schedule step_lr_rescale_schedule step_lr_rescale_warmup_samples stream_ckpt_dequant
    strict_fsdp_dtensor_load suggested_communication_unit_size symmetric_ar_type te_precision_config_file
    te_rng_tracker teacher tensor_metrics tensor_model_parallel_size tensor_parallel_num_sequence_shards
    tensor_parallel_num_weight_shards test_data_path test_mode throughput_window_size timers timing_log_level
    timing_log_option titles_data_path torch_fsdp2_reshard_after_forward tp_only_amax_red train_data_path
    train_full_dataset train_iters train_samples train_sync_interval transformer_pipeline_model_parallel_size
    trust_remote_code use_arbitrary_attention_mask use_checkpoint_args use_checkpoint_opt_param_scheduler
    use_cpu_initialization use_custom_fsdp use_dist_ckpt use_dist_ckpt_deprecated use_distributed_optimizer
    use_flash_attn use_fused_mhc use_fused_mla_kv_rope_quant use_fused_mla_q_uproj
    use_fused_weighted_squared_relu use_gigatoken use_gloo_process_groups use_inference_optimized_layers
    use_kitchen use_kitchen_attention use_layer_wise_distributed_optimizer use_layer_wise_param_layout
    use_legacy_static_engine use_mamba_mem_eff_path use_megatron_fsdp use_mp_args_from_checkpoint_args
    use_nsys_profiler use_one_sent_docs use_persistent_ckpt_worker use_precision_aware_optimizer
    use_pytorch_profiler use_ring_exchange_p2p use_sharp use_te_activation_func use_te_rng_tracker
    use_tokenizer_model_from_checkpoint_args use_torch_fsdp2 use_torch_optimizer_for_cpu_offload
    use_tp_pp_dp_mapping use_transformer_engine_op_fuser use_varlen_dataset valid_data_path
    validation_set_names variable_seq_lengths varlen_mock_dataset_config_json varlen_sbhd_validation
    verify_integrity virtual_pipeline_model_parallel_size vocab_file warmup wd_incr_steps weight_decay
    weight_decay_incr_style wgrad_deferral_limit world_size wsd_decay_steps yaml_cfg
"""
# The same in Megatron-Bridge's providers for Falcon-H1, DeepSeek-V4 and Qwen's newer models.
_PROVIDERS = """
    A_init_dist A_init_range apply_rotary_pos_emb_in_fp32 chunk_size conv_init dist_train dt_init dt_init_floor
    dt_max dt_min dt_scale language_max_sequence_length max_vision_cuda_graph_seq_length use_hf_vision_model
    cp_partition_mode ple_embedding_sharding ple_freeze_ngram_embeddings qsa_force_sparse
    decoder_sparse_step head_dim mlp_only_layers pretrained_model_name
"""

_GROUPS = ("_", *f"{_RUNNING_GROUPS} {_PART_GROUPS}".split())
_NAMES = frozenset(f"{_PARTS} {_SHOWN} {_RUNNING} {_PROVIDERS}".split())


def is_harmless(name: str) -> bool:
    return name in _NAMES or name.startswith(_GROUPS)

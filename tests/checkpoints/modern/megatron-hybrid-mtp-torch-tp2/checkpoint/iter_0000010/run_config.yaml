_target_: megatron.training.config.container.PretrainConfigContainer
checkpoint:
  _target_: megatron.training.config.training_config.CheckpointConfig
  async_ckpt_cpu_priority: 10
  async_ckpt_io_priority: 3
  async_ckpt_use_cpu_shm: false
  async_save: false
  async_strategy: nvrx
  async_write_results_mp_mode: fork
  auto_detect_ckpt_format: false
  ckpt_assume_constant_structure: false
  ckpt_convert_format: null
  ckpt_convert_save: null
  ckpt_convert_update_legacy_dist_opt_format: false
  ckpt_drop_redundant_extra_state: false
  ckpt_format: torch
  ckpt_fully_parallel_load_exchange_algo: broadcast
  ckpt_fully_parallel_load_per_rank_objects: false
  ckpt_fully_parallel_load_process_group: dp
  ckpt_fully_parallel_save_process_group: dp
  ckpt_load_validate_sharding_integrity: true
  ckpt_pg_tensors_cache_create: false
  ckpt_pg_tensors_cache_path: null
  ckpt_step: null
  dist_ckpt_optim_fully_reshardable: false
  dist_ckpt_save_pre_mcore_014: false
  dist_ckpt_strictness: assume_ok_unexpected
  dist_ckpt_workers: 1
  distrib_optim_fully_reshardable_mem_efficient: false
  exit_on_missing_checkpoint: false
  finetune: false
  fully_parallel_load: false
  fully_parallel_save: true
  load: null
  load_main_params_from_ckpt: false
  load_optim: true
  load_rng: true
  most_recent_k: -1
  non_persistent_ckpt_type: null
  non_persistent_global_ckpt_dir: null
  non_persistent_local_ckpt_algo: fully_parallel
  non_persistent_local_ckpt_dir: null
  non_persistent_save_interval: null
  override_ckpt_iteration: null
  pretrained_checkpoint: null
  replication: false
  replication_factor: 2
  replication_jump: null
  save: checkpoint
  save_activations_interval: null
  save_dgrads_interval: null
  save_interval: 10
  save_optim: true
  save_params_interval: null
  save_retain_interval: null
  save_rng: true
  save_tokenizer_assets: true
  save_tokens_per_expert_interval: null
  save_wgrads_interval: null
  stream_ckpt_dequant: false
  strict_fsdp_dtensor_load: true
  use_checkpoint_args: false
  use_mp_args_from_checkpoint_args: false
  use_persistent_ckpt_worker: false
  use_tokenizer_model_from_checkpoint_args: true
  verify_integrity: false
data:
  _target_: megatron.training.config.dataset_config.DataConfig
  dataloader:
    _target_: megatron.training.config.dataset_config.DataloaderConfig
    data_sharding: true
    dataloader_type: single
    drop_last: true
    num_workers: 2
    persistent_workers: true
    pin_memory: true
  dataset: null
  dataset_type: null
ddp:
  _bucket_size_resolved: false
  _target_: megatron.core.distributed.distributed_data_parallel_config.DistributedDataParallelConfig
  align_param_gather: false
  average_in_collective: false
  bucket_size: null
  check_for_large_grads: false
  check_for_nan_in_grad: true
  data_parallel_sharding_strategy: optim_grads_params
  delay_wgrad_compute: false
  disable_symmetric_registration: false
  expert_data_parallel_sharding_strategy: optim_grads_params
  expert_num_distributed_optimizer_instances: 1
  expert_outer_dp_sharding_strategy: no_shard
  fp4_param_gather: false
  fp8_param_gather: false
  fsdp_all_gather_in_start_param_sync: true
  fsdp_db_use_persist_buf_on_alloc_fail: false
  fsdp_double_buffer: false
  fsdp_manual_registration: false
  grad_buffer_offload: false
  grad_reduce_in_fp32: true
  gradient_reduce_div_fusion: true
  gtp_remat_reduce_scatter_with_fp32_accumulation: false
  hfsdp_param_gather_overlap: false
  keep_fp8_transpose_cache: false
  megatron_fsdp_cuda_graph_mode: false
  megatron_fsdp_enable_fine_grained_param_gather: false
  megatron_fsdp_grad_comm_dtype: null
  megatron_fsdp_main_grads_dtype: null
  megatron_fsdp_main_params_dtype:
    _call_: false
    _target_: torch.float32
  megatron_fsdp_max_pool_double_buffer: false
  megatron_fsdp_padded_shards: true
  megatron_fsdp_use_decoupled_grad: false
  megatron_fsdp_version: 1
  nccl_ub: false
  num_buckets: null
  num_distributed_optimizer_instances: 1
  outer_dp_sharding_strategy: no_shard
  overlap_grad_reduce: false
  overlap_outer_communication: false
  overlap_param_gather: false
  pad_buckets_for_high_nccl_busbw: false
  param_name_patterns_for_fp32_local_accumulation: []
  reduce_scatter_with_fp32_accumulation: false
  reuse_grad_buf_for_mxfp8_param_ag: false
  suggested_communication_unit_size: null
  use_custom_fsdp: false
  use_distributed_optimizer: false
  use_megatron_fsdp: false
dist:
  _target_: megatron.training.config.common_config.DistributedInitConfig
  align_grad_reduce: true
  create_separate_param_all_gather_groups: false
  disable_jit_fuser: false
  distributed_backend: nccl
  distributed_timeout_minutes: 10
  distributed_timeout_seconds_after_init: null
  external_gpu_device_mapping: false
  fake_process_group: false
  flight_recorder_dump_on_timeout: true
  flight_recorder_dump_path: null
  flight_recorder_extra_dump_on_exec: true
  flight_recorder_include_only_active: true
  flight_recorder_include_stack_trace: false
  flight_recorder_trace_buffer_size: 2000
  high_priority_stream_groups: []
  lazy_mpu_init: false
  local_rank: 0
  nccl_communicator_config_path: null
  sharp_enabled_group: null
  use_gloo_process_groups: true
  use_sharp: false
  use_tp_pp_dp_mapping: false
distillation: null
fault_tolerance:
  _target_: megatron.training.config.resilience_config.FaultToleranceConfig
  adlr_autoresume: false
  adlr_autoresume_interval: 1000
  calc_ft_timeouts: false
  enable_ft_package: false
  fault_injector: null
  ft_num_warmup_iters: 5
logger:
  _target_: megatron.training.config.training_config.LoggerConfig
  app_tag_run_name: null
  app_tag_run_version: 0.0.0
  enable_one_logger: false
  filter_warnings: true
  log_device_memory_used: false
  log_energy: false
  log_interval: 100
  log_l2_norm_grad_to_tensorboard: false
  log_loss_scale_to_tensorboard: true
  log_memory_interval: null
  log_memory_to_tensorboard: false
  log_params_norm: false
  log_progress: false
  log_runtime_to_tensorboard: false
  log_throughput: false
  log_throughput_to_tensorboard: false
  log_timers_to_tensorboard: false
  log_validation_ppl_to_tensorboard: false
  log_world_size_to_tensorboard: false
  logging_level: null
  memory_keys: null
  modules_to_filter: null
  moe_routing_trace_capture_hidden_states: false
  moe_routing_trace_capture_logits: false
  moe_routing_trace_dump_weights: false
  moe_routing_trace_max_training_iters: null
  moe_routing_trace_path: null
  one_logger_async: false
  one_logger_project: megatron-lm
  one_logger_run_name: null
  otel_enabled: false
  otel_service_name: null
  otel_span_groups: null
  runtime_time_unit: hours
  save_config_filepath: null
  set_level_for_all_loggers: false
  tensor_metrics: []
  tensorboard_dir: null
  tensorboard_log_interval: 1
  tensorboard_queue_size: 1000
  throughput_window_size: 100
  timing_log_level: 0
  timing_log_option: minmax
  wandb_entity: null
  wandb_exp_name: null
  wandb_project: null
  wandb_run_id: null
  wandb_save_dir: null
model:
  _builder_: megatron.training.models.hybrid.HybridModelBuilder
  _target_: megatron.training.models.hybrid.HybridModelConfig
  extra_checkpoint_metadata: null
  fp16_lm_cross_entropy: false
  hybrid_attention_ratio: 0.0
  hybrid_layer_pattern: M*EM/*E/*E
  hybrid_mlp_ratio: 0.0
  hybrid_override_pattern: null
  hybrid_stack_spec:
    _target_: megatron.core.transformer.spec_utils.ModuleSpec
    metainfo: {}
    module:
      _call_: false
      _target_: megatron.core.models.hybrid.hybrid_block.HybridStack
    params: {}
    submodules:
      _target_: megatron.core.models.hybrid.hybrid_block.HybridStackSubmodules
      attention_layer:
        _target_: megatron.core.transformer.spec_utils.ModuleSpec
        metainfo: {}
        module:
          _call_: false
          _target_: megatron.core.transformer.transformer_layer.TransformerLayer
        params: {}
        submodules:
          _target_: megatron.core.transformer.transformer_layer.TransformerLayerSubmodules
          cross_attention:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attn_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          input_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          mlp:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          mlp_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          mlp_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_cross_attn_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_mlp_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attention:
            _target_: megatron.core.transformer.spec_utils.ModuleSpec
            metainfo: {}
            module:
              _call_: false
              _target_: megatron.core.transformer.attention.SelfAttention
            params:
              attn_mask_type:
                _args_:
                - 2
                _call_: true
                _name_: causal
                _target_: megatron.core.transformer.enums.AttnMaskType
            submodules:
              _target_: megatron.core.transformer.attention.SelfAttentionSubmodules
              core_attention:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEDotProductAttention
              k_layernorm: null
              linear_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TERowParallelLinear
              linear_qkv:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TELayerNormColumnParallelLinear
              q_layernorm: null
          self_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attn_bda:
            _call_: false
            _target_: megatron.core.fusions.fused_bias_dropout.get_bias_dropout_add
          sharded_state_dict_keys_map: {}
      csa_layer:
        _target_: megatron.core.transformer.spec_utils.ModuleSpec
        metainfo: {}
        module:
          _call_: false
          _target_: megatron.core.transformer.transformer_layer.TransformerLayer
        params: {}
        submodules:
          _target_: megatron.core.transformer.transformer_layer.TransformerLayerSubmodules
          cross_attention:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attn_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          input_layernorm:
            _call_: false
            _target_: megatron.core.extensions.transformer_engine.TENorm
          mlp:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          mlp_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          mlp_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_cross_attn_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_mlp_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attention:
            _target_: megatron.core.transformer.spec_utils.ModuleSpec
            metainfo:
              fuse_input_layernorm: false
            module:
              _call_: false
              _target_: megatron.core.transformer.experimental_attention_variant.deepseek_v4_hybrid_attention.DSv4HybridSelfAttention
            params:
              attn_mask_type:
                _args_:
                - 2
                _call_: true
                _name_: causal
                _target_: megatron.core.transformer.enums.AttnMaskType
            submodules:
              _target_: megatron.core.transformer.experimental_attention_variant.deepseek_v4_hybrid_attention.DSv4HybridSelfAttentionSubmodules
              core_attention:
                _args_: []
                _partial_: true
                _target_: megatron.core.transformer.experimental_attention_variant.csa.CompressedSparseAttention
                submodules:
                  _target_: megatron.core.transformer.experimental_attention_variant.csa.CompressedSparseAttentionSubmodules
                  compressor:
                    _args_: []
                    _partial_: true
                    _target_: megatron.core.transformer.experimental_attention_variant.csa.Compressor
                    submodules:
                      _target_: megatron.core.transformer.experimental_attention_variant.csa.CompressorSubmodules
                      linear_wgate:
                        _call_: false
                        _target_: megatron.core.extensions.transformer_engine.TELinear
                      linear_wkv:
                        _call_: false
                        _target_: megatron.core.extensions.transformer_engine.TELinear
                      norm:
                        _call_: false
                        _target_: megatron.core.extensions.transformer_engine.TENorm
                  indexer:
                    _args_: []
                    _partial_: true
                    _target_: megatron.core.transformer.experimental_attention_variant.csa.CSAIndexer
                    submodules:
                      _target_: megatron.core.transformer.experimental_attention_variant.csa.CSAIndexerSubmodules
                      compressor:
                        _args_: []
                        _partial_: true
                        _target_: megatron.core.transformer.experimental_attention_variant.csa.Compressor
                        submodules:
                          _target_: megatron.core.transformer.experimental_attention_variant.csa.CompressorSubmodules
                          linear_wgate:
                            _call_: false
                            _target_: megatron.core.extensions.transformer_engine.TELinear
                          linear_wkv:
                            _call_: false
                            _target_: megatron.core.extensions.transformer_engine.TELinear
                          norm:
                            _call_: false
                            _target_: megatron.core.extensions.transformer_engine.TENorm
                      linear_weights_proj:
                        _call_: false
                        _target_: megatron.core.extensions.transformer_engine.TELinear
                      linear_wq_b:
                        _call_: false
                        _target_: megatron.core.extensions.transformer_engine.TELinear
              kv_layernorm:
                _call_: false
                _target_: megatron.core.transformer.identity_op.IdentityOp
              linear_kv_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              linear_o_group_proj:
                _call_: false
                _target_: megatron.core.extensions.te_batched_linear._TEBatchedLinear
              linear_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TERowParallelLinear
              linear_q_down_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TELinear
              linear_q_up_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              q_layernorm:
                _call_: false
                _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attn_bda:
            _call_: false
            _target_: megatron.core.fusions.fused_bias_dropout.get_bias_dropout_add
          sharded_state_dict_keys_map: {}
      csa_qk_layernorm_layer:
        _target_: megatron.core.transformer.spec_utils.ModuleSpec
        metainfo: {}
        module:
          _call_: false
          _target_: megatron.core.transformer.transformer_layer.TransformerLayer
        params: {}
        submodules:
          _target_: megatron.core.transformer.transformer_layer.TransformerLayerSubmodules
          cross_attention:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attn_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          input_layernorm:
            _call_: false
            _target_: megatron.core.extensions.transformer_engine.TENorm
          mlp:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          mlp_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          mlp_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_cross_attn_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_mlp_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attention:
            _target_: megatron.core.transformer.spec_utils.ModuleSpec
            metainfo:
              fuse_input_layernorm: false
            module:
              _call_: false
              _target_: megatron.core.transformer.experimental_attention_variant.deepseek_v4_hybrid_attention.DSv4HybridSelfAttention
            params:
              attn_mask_type:
                _args_:
                - 2
                _call_: true
                _name_: causal
                _target_: megatron.core.transformer.enums.AttnMaskType
            submodules:
              _target_: megatron.core.transformer.experimental_attention_variant.deepseek_v4_hybrid_attention.DSv4HybridSelfAttentionSubmodules
              core_attention:
                _args_: []
                _partial_: true
                _target_: megatron.core.transformer.experimental_attention_variant.csa.CompressedSparseAttention
                submodules:
                  _target_: megatron.core.transformer.experimental_attention_variant.csa.CompressedSparseAttentionSubmodules
                  compressor:
                    _args_: []
                    _partial_: true
                    _target_: megatron.core.transformer.experimental_attention_variant.csa.Compressor
                    submodules:
                      _target_: megatron.core.transformer.experimental_attention_variant.csa.CompressorSubmodules
                      linear_wgate:
                        _call_: false
                        _target_: megatron.core.extensions.transformer_engine.TELinear
                      linear_wkv:
                        _call_: false
                        _target_: megatron.core.extensions.transformer_engine.TELinear
                      norm:
                        _call_: false
                        _target_: megatron.core.extensions.transformer_engine.TENorm
                  indexer:
                    _args_: []
                    _partial_: true
                    _target_: megatron.core.transformer.experimental_attention_variant.csa.CSAIndexer
                    submodules:
                      _target_: megatron.core.transformer.experimental_attention_variant.csa.CSAIndexerSubmodules
                      compressor:
                        _args_: []
                        _partial_: true
                        _target_: megatron.core.transformer.experimental_attention_variant.csa.Compressor
                        submodules:
                          _target_: megatron.core.transformer.experimental_attention_variant.csa.CompressorSubmodules
                          linear_wgate:
                            _call_: false
                            _target_: megatron.core.extensions.transformer_engine.TELinear
                          linear_wkv:
                            _call_: false
                            _target_: megatron.core.extensions.transformer_engine.TELinear
                          norm:
                            _call_: false
                            _target_: megatron.core.extensions.transformer_engine.TENorm
                      linear_weights_proj:
                        _call_: false
                        _target_: megatron.core.extensions.transformer_engine.TELinear
                      linear_wq_b:
                        _call_: false
                        _target_: megatron.core.extensions.transformer_engine.TELinear
              kv_layernorm:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TENorm
              linear_kv_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              linear_o_group_proj:
                _call_: false
                _target_: megatron.core.extensions.te_batched_linear._TEBatchedLinear
              linear_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TERowParallelLinear
              linear_q_down_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TELinear
              linear_q_up_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              q_layernorm:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TENorm
          self_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attn_bda:
            _call_: false
            _target_: megatron.core.fusions.fused_bias_dropout.get_bias_dropout_add
          sharded_state_dict_keys_map: {}
      dsa_layer:
        _target_: megatron.core.transformer.spec_utils.ModuleSpec
        metainfo: {}
        module:
          _call_: false
          _target_: megatron.core.transformer.transformer_layer.TransformerLayer
        params: {}
        submodules:
          _target_: megatron.core.transformer.transformer_layer.TransformerLayerSubmodules
          cross_attention:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attn_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          input_layernorm:
            _call_: false
            _target_: megatron.core.extensions.transformer_engine.TENorm
          mlp:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          mlp_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          mlp_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_cross_attn_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_mlp_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attention:
            _target_: megatron.core.transformer.spec_utils.ModuleSpec
            metainfo: {}
            module:
              _call_: false
              _target_: megatron.core.transformer.experimental_attention_variant.absorbed_mla.AbsorbedMLASelfAttention
            params:
              attn_mask_type:
                _args_:
                - 2
                _call_: true
                _name_: causal
                _target_: megatron.core.transformer.enums.AttnMaskType
            submodules:
              _target_: megatron.core.transformer.experimental_attention_variant.absorbed_mla.AbsorbedMLASelfAttentionSubmodules
              core_attention:
                _target_: megatron.core.transformer.spec_utils.ModuleSpec
                metainfo: {}
                module:
                  _call_: false
                  _target_: megatron.core.transformer.experimental_attention_variant.dsa.DSAttention
                params: {}
                submodules:
                  _target_: megatron.core.transformer.experimental_attention_variant.dsa.DSAttentionSubmodules
                  indexer:
                    _target_: megatron.core.transformer.spec_utils.ModuleSpec
                    metainfo: {}
                    module:
                      _call_: false
                      _target_: megatron.core.transformer.experimental_attention_variant.dsa.DSAIndexer
                    params: {}
                    submodules:
                      _target_: megatron.core.transformer.experimental_attention_variant.dsa.DSAIndexerSubmodules
                      k_norm:
                        _call_: false
                        _target_: megatron.core.extensions.transformer_engine.TENorm
                      linear_weights_proj:
                        _call_: false
                        _target_: megatron.core.extensions.transformer_engine.TELinear
                      linear_wk:
                        _call_: false
                        _target_: megatron.core.extensions.transformer_engine.TELinear
                      linear_wq_b:
                        _call_: false
                        _target_: megatron.core.extensions.transformer_engine.TELinear
              kv_layernorm:
                _call_: false
                _target_: megatron.core.transformer.identity_op.IdentityOp
              linear_kv_down_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TELinear
              linear_kv_up_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              linear_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TERowParallelLinear
              linear_q_down_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TELinear
              linear_q_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              linear_q_up_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              q_layernorm:
                _call_: false
                _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attn_bda:
            _call_: false
            _target_: megatron.core.fusions.fused_bias_dropout.get_bias_dropout_add
          sharded_state_dict_keys_map: {}
      final_norm:
        _call_: false
        _target_: megatron.core.extensions.transformer_engine.TENorm
      gdn2_layer:
        _target_: megatron.core.transformer.spec_utils.ModuleSpec
        metainfo: {}
        module:
          _call_: false
          _target_: megatron.core.transformer.transformer_layer.TransformerLayer
        params: {}
        submodules:
          _target_: megatron.core.transformer.transformer_layer.TransformerLayerSubmodules
          cross_attention:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attn_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          input_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          mlp:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          mlp_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          mlp_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_cross_attn_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_mlp_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attention:
            _target_: megatron.core.transformer.spec_utils.ModuleSpec
            metainfo: {}
            module:
              _call_: false
              _target_: megatron.core.ssm.gated_delta_net.gdn2.GatedDeltaNet2
            params: {}
            submodules:
              _target_: megatron.core.ssm.gated_delta_net.common.GatedDeltaNetSubmodules
              in_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TELayerNormColumnParallelLinear
              out_norm:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TENorm
              out_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TERowParallelLinear
          self_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attn_bda:
            _call_: false
            _target_: megatron.core.fusions.fused_bias_dropout.get_bias_dropout_add
          sharded_state_dict_keys_map: {}
      gdn_layer:
        _target_: megatron.core.transformer.spec_utils.ModuleSpec
        metainfo: {}
        module:
          _call_: false
          _target_: megatron.core.transformer.transformer_layer.TransformerLayer
        params: {}
        submodules:
          _target_: megatron.core.transformer.transformer_layer.TransformerLayerSubmodules
          cross_attention:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attn_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          input_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          mlp:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          mlp_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          mlp_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_cross_attn_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_mlp_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attention:
            _target_: megatron.core.transformer.spec_utils.ModuleSpec
            metainfo: {}
            module:
              _call_: false
              _target_: megatron.core.ssm.gated_delta_net.gdn.GatedDeltaNet
            params: {}
            submodules:
              _target_: megatron.core.ssm.gated_delta_net.common.GatedDeltaNetSubmodules
              in_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TELayerNormColumnParallelLinear
              out_norm:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TENorm
              out_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TERowParallelLinear
          self_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attn_bda:
            _call_: false
            _target_: megatron.core.fusions.fused_bias_dropout.get_bias_dropout_add
          sharded_state_dict_keys_map: {}
      kda_layer:
        _target_: megatron.core.transformer.spec_utils.ModuleSpec
        metainfo: {}
        module:
          _call_: false
          _target_: megatron.core.transformer.transformer_layer.TransformerLayer
        params: {}
        submodules:
          _target_: megatron.core.transformer.transformer_layer.TransformerLayerSubmodules
          cross_attention:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attn_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          input_layernorm:
            _call_: false
            _target_: megatron.core.extensions.transformer_engine.TENorm
          mlp:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          mlp_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          mlp_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_cross_attn_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_mlp_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attention:
            _target_: megatron.core.transformer.spec_utils.ModuleSpec
            metainfo: {}
            module:
              _call_: false
              _target_: megatron.core.ssm.gated_delta_net.kda.KimiDeltaAttention
            params: {}
            submodules:
              _target_: megatron.core.ssm.gated_delta_net.kda.KimiDeltaAttentionSubmodules
              beta_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              f_a_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TELinear
              f_b_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              g_a_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TELinear
              g_b_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              in_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              out_norm:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TENorm
              out_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TERowParallelLinear
          self_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attn_bda:
            _call_: false
            _target_: megatron.core.fusions.fused_bias_dropout.get_bias_dropout_add
          sharded_state_dict_keys_map: {}
      mamba_layer:
        _target_: megatron.core.transformer.spec_utils.ModuleSpec
        metainfo: {}
        module:
          _call_: false
          _target_: megatron.core.ssm.mamba_layer.MambaLayer
        params: {}
        submodules:
          _target_: megatron.core.ssm.mamba_layer.MambaLayerSubmodules
          mamba_bda:
            _call_: false
            _target_: megatron.core.fusions.fused_bias_dropout.get_bias_dropout_add
          mixer:
            _target_: megatron.core.transformer.spec_utils.ModuleSpec
            metainfo: {}
            module:
              _call_: false
              _target_: megatron.core.ssm.mamba_mixer.MambaMixer
            params: {}
            submodules:
              _target_: megatron.core.ssm.mamba_mixer.MambaMixerSubmodules
              in_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TELayerNormColumnParallelLinear
              out_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TERowParallelLinear
              split_conv1d_scan: null
          norm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          sharded_state_dict_keys_map: {}
      mla_fused_down_proj_layer:
        _target_: megatron.core.transformer.spec_utils.ModuleSpec
        metainfo: {}
        module:
          _call_: false
          _target_: megatron.core.transformer.transformer_layer.TransformerLayer
        params: {}
        submodules:
          _target_: megatron.core.transformer.transformer_layer.TransformerLayerSubmodules
          cross_attention:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attn_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          input_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          mlp:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          mlp_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          mlp_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_cross_attn_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_mlp_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attention:
            _target_: megatron.core.transformer.spec_utils.ModuleSpec
            metainfo: {}
            module:
              _call_: false
              _target_: megatron.core.transformer.multi_latent_attention.FusedMLASelfAttention
            params:
              attn_mask_type:
                _args_:
                - 2
                _call_: true
                _name_: causal
                _target_: megatron.core.transformer.enums.AttnMaskType
            submodules:
              _target_: megatron.core.transformer.multi_latent_attention.MLASelfAttentionSubmodules
              core_attention:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEDotProductAttention
              kv_layernorm:
                _call_: false
                _target_: megatron.core.transformer.identity_op.IdentityOp
              linear_kv_down_proj: null
              linear_kv_up_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              linear_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TERowParallelLinear
              linear_q_down_proj: null
              linear_q_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              linear_q_up_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              linear_qkv_down_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TELayerNormColumnParallelLinear
              q_layernorm:
                _call_: false
                _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attn_bda:
            _call_: false
            _target_: megatron.core.fusions.fused_bias_dropout.get_bias_dropout_add
          sharded_state_dict_keys_map:
            self_attention.linear_kv_down_proj.layer_norm_: input_layernorm.
            self_attention.linear_q_down_proj.layer_norm_: input_layernorm.
            self_attention.linear_qkv_down_proj.layer_norm_: input_layernorm.
      mla_layer:
        _target_: megatron.core.transformer.spec_utils.ModuleSpec
        metainfo: {}
        module:
          _call_: false
          _target_: megatron.core.transformer.transformer_layer.TransformerLayer
        params: {}
        submodules:
          _target_: megatron.core.transformer.transformer_layer.TransformerLayerSubmodules
          cross_attention:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attn_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          input_layernorm:
            _call_: false
            _target_: megatron.core.extensions.transformer_engine.TENorm
          mlp:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          mlp_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          mlp_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_cross_attn_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_mlp_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attention:
            _target_: megatron.core.transformer.spec_utils.ModuleSpec
            metainfo: {}
            module:
              _call_: false
              _target_: megatron.core.transformer.multi_latent_attention.MLASelfAttention
            params:
              attn_mask_type:
                _args_:
                - 2
                _call_: true
                _name_: causal
                _target_: megatron.core.transformer.enums.AttnMaskType
            submodules:
              _target_: megatron.core.transformer.multi_latent_attention.MLASelfAttentionSubmodules
              core_attention:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEDotProductAttention
              kv_layernorm:
                _call_: false
                _target_: megatron.core.transformer.identity_op.IdentityOp
              linear_kv_down_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TELinear
              linear_kv_up_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              linear_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TERowParallelLinear
              linear_q_down_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TELinear
              linear_q_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              linear_q_up_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              linear_qkv_down_proj: null
              q_layernorm:
                _call_: false
                _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attn_bda:
            _call_: false
            _target_: megatron.core.fusions.fused_bias_dropout.get_bias_dropout_add
          sharded_state_dict_keys_map: {}
      mlp_layer:
        _target_: megatron.core.transformer.spec_utils.ModuleSpec
        metainfo: {}
        module:
          _call_: false
          _target_: megatron.core.ssm.mlp_layer.MLPLayer
        params: {}
        submodules:
          _target_: megatron.core.transformer.transformer_layer.TransformerLayerSubmodules
          cross_attention:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attn_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          input_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          mlp:
            _args_: []
            _partial_: true
            _target_: megatron.core.transformer.mlp.MLP.as_mlp_submodule
            submodules:
              _target_: megatron.core.transformer.mlp.MLPSubmodules
              activation_func: null
              linear_fc1:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TELayerNormColumnParallelLinear
              linear_fc2:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TERowParallelLinear
          mlp_bda:
            _call_: false
            _target_: megatron.core.fusions.fused_bias_dropout.get_bias_dropout_add
          mlp_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_cross_attn_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_mlp_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attention:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attn_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          sharded_state_dict_keys_map: {}
      moe_layer:
        _target_: megatron.core.transformer.spec_utils.ModuleSpec
        metainfo: {}
        module:
          _call_: false
          _target_: megatron.core.transformer.transformer_layer.MoETransformerLayer
        params: {}
        submodules:
          _target_: megatron.core.transformer.transformer_layer.TransformerLayerSubmodules
          cross_attention:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          cross_attn_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          input_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          mlp:
            _args_: []
            _partial_: true
            _target_: megatron.core.transformer.moe.moe_layer.MoELayer
            submodules:
              _target_: megatron.core.transformer.moe.moe_layer.MoESubmodules
              experts:
                _args_: []
                _partial_: true
                _target_: megatron.core.transformer.moe.experts.TEGroupedMLP
                submodules:
                  _target_: megatron.core.transformer.moe.experts.GroupedMLPSubmodules
                  activation_func:
                    _call_: false
                    _target_: megatron.core.extensions.transformer_engine.TEActivationOp
                  linear_fc1:
                    _call_: false
                    _target_: megatron.core.extensions.transformer_engine.TEColumnParallelGroupedLinear
                  linear_fc2:
                    _call_: false
                    _target_: megatron.core.extensions.transformer_engine.TERowParallelGroupedLinear
              router:
                _call_: false
                _target_: megatron.core.transformer.moe.router.TopKRouter
              shared_experts:
                _args_: []
                _partial_: true
                _target_: megatron.core.models.gpt.moe_module_specs._build_shared_experts
                submodules:
                  _target_: megatron.core.transformer.mlp.MLPSubmodules
                  activation_func:
                    _call_: false
                    _target_: megatron.core.extensions.transformer_engine.TEActivationOp
                  linear_fc1:
                    _call_: false
                    _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
                  linear_fc2:
                    _call_: false
                    _target_: megatron.core.extensions.transformer_engine.TERowParallelLinear
          mlp_bda:
            _call_: false
            _target_: megatron.core.fusions.fused_bias_dropout.get_bias_dropout_add
          mlp_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_cross_attn_layernorm:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          pre_mlp_layernorm:
            _call_: false
            _target_: megatron.core.extensions.transformer_engine.TENorm
          self_attention:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attention_hyper_connection:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityOp
          self_attn_bda:
            _call_: false
            _target_: megatron.core.transformer.identity_op.IdentityFuncOp
          sharded_state_dict_keys_map: {}
      mtp_block_spec:
        _target_: megatron.core.transformer.spec_utils.ModuleSpec
        metainfo: {}
        module:
          _call_: false
          _target_: megatron.core.transformer.multi_token_prediction.MultiTokenPredictionBlock
        params: {}
        submodules:
          _target_: megatron.core.transformer.multi_token_prediction.MultiTokenPredictionBlockSubmodules
          layer_specs:
          - _target_: megatron.core.transformer.spec_utils.ModuleSpec
            metainfo: {}
            module:
              _call_: false
              _target_: megatron.core.transformer.multi_token_prediction.MultiTokenPredictionLayer
            params: {}
            submodules:
              _target_: megatron.core.transformer.multi_token_prediction.MultiTokenPredictionLayerSubmodules
              e_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              eh_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              enorm:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TENorm
              h_proj:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TEColumnParallelLinear
              hnorm:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TENorm
              layer_norm:
                _call_: false
                _target_: megatron.core.extensions.transformer_engine.TENorm
              mtp_model_layer: null
      mtp_stack_submodules: null
  logit_dtype: null
  make_vocab_size_divisible_by: 128
  parallel_output: true
  position_embedding_type: rope
  restore_modelopt_state: false
  rotary_base: 10000
  rotary_percent: 1.0
  seq_len_interpolation_factor: null
  seq_length: 512
  share_embeddings_and_output_weights: false
  should_pad_vocab: false
  tp_comm_overlap_cfg: null
  transformations: null
  transformer:
    _target_: megatron.core.transformer.transformer_config.TransformerConfig
    account_for_embedding_in_pipeline_split: false
    account_for_loss_in_pipeline_split: false
    activation_func:
      _call_: false
      _target_: megatron.core.activations.squared_relu
    activation_func_clamp_value: null
    activation_func_fp8_input_store: false
    activation_func_tanh_clamp_scale: null
    activation_func_tanh_clamp_scale_linear: null
    activation_offload_fraction: 1.0
    add_bias_linear: false
    add_qkv_bias: false
    apply_query_key_layer_scaling: false
    apply_residual_connection_post_layernorm: false
    apply_rope_fusion: false
    attention_backend:
      _args_:
      - 5
      _call_: true
      _name_: auto
      _target_: megatron.core.transformer.enums.AttnBackend
    attention_cp_layout: zigzag
    attention_dropout: 0.1
    attention_output_gate: false
    attention_softmax_in_fp32: false
    attn_logit_softcapping: null
    autocast_dtype:
      _call_: false
      _target_: torch.bfloat16
    barrier_with_L1_time: true
    batch_invariant_backend: te_native
    batch_invariant_collective: ordered
    batch_invariant_mode: false
    batch_invariant_peer_tp_size: null
    batch_p2p_comm: true
    batch_p2p_sync: true
    bf16: true
    bias_activation_fusion: false
    bias_dropout_fusion: true
    calculate_per_token_loss: false
    clone_scatter_output_in_embedding: true
    config_logger_dir: ''
    context_parallel_size: 1
    cp_comm_type: p2p
    cpu_offloading: false
    cpu_offloading_activations: true
    cpu_offloading_double_buffering: false
    cpu_offloading_num_layers: 0
    cpu_offloading_retain_pinned_cpu_buffers: false
    cpu_offloading_weights: false
    cross_entropy_fusion_impl: native
    cross_entropy_loss_fusion: false
    cross_entropy_mxfp8_grad: false
    csa_compress_ratios: null
    csa_compress_rotary_base: 40000.0
    csa_dense_mode: false
    csa_window_size: 128
    cuda_graph_impl: none
    cuda_graph_modules: []
    cuda_graph_pair_hybrid_layers: false
    cuda_graph_retain_backward_graph: false
    cuda_graph_scope: null
    cuda_graph_thd_max_packed_sequences: null
    cuda_graph_use_single_mempool: true
    cuda_graph_warmup_steps: 3
    deallocate_pipeline_outputs: true
    defer_embedding_wgrad_compute: false
    delay_offload_until_cuda_graph: false
    delay_wgrad_compute: false
    delta_offload_bytes_across_pp_ranks: 0
    deterministic_mode: false
    disable_bf16_reduced_precision_matmul: false
    disable_parameter_transpose_cache: false
    distribute_saved_activations: false
    dsa_fwd_use_dense_attn: false
    dsa_indexer_head_dim: null
    dsa_indexer_k_norm_epsilon: null
    dsa_indexer_k_norm_fp32: false
    dsa_indexer_kpool: 1
    dsa_indexer_kpool_always_select_tail: true
    dsa_indexer_kpool_use_quantization: false
    dsa_indexer_loss_coeff: null
    dsa_indexer_mode: standard
    dsa_indexer_n_heads: null
    dsa_indexer_qk_proj_use_quantization: true
    dsa_indexer_rope_interleaved: false
    dsa_indexer_rotate_activation: true
    dsa_indexer_scoring_relu: true
    dsa_indexer_skip_topk_offset: 0
    dsa_indexer_topk: null
    dsa_indexer_topk_freq: 1
    dsa_indexer_use_sparse_loss: false
    dsa_indexer_weights_proj_output_dtype: bf16
    dsa_indexer_weights_proj_use_quantization: true
    dsa_kernel_backend: none
    dsa_reset_indexer_on_load: false
    dynamic_context_parallel: false
    embedding_init_method:
      _args_: []
      _partial_: true
      _target_: torch.nn.init.normal_
      mean: 0.0
      std: 0.02
    embedding_init_method_std: 0.02
    enable_autocast: false
    enable_cuda_graph: false
    enable_mhc_connections: false
    ep_overlap_early_attn_memory_release: false
    experimental_attention_variant: null
    expert_gtp_weight_remat_size: 1
    expert_model_parallel_size: 1
    expert_tensor_parallel_num_weight_shards: 2
    expert_tensor_parallel_size: 2
    external_cuda_graph: false
    ffn_hidden_size: 32
    fine_grained_activation_offloading: false
    fine_grained_offloading_buffer_size_gib: 0.0
    fine_grained_offloading_max_inflight_offloads: null
    first_last_layers_bf16: false
    flash_attention_version: null
    flash_decode: false
    fp16: false
    fp32_residual_connection: false
    fp4: null
    fp4_param: false
    fp4_quantizer_factory: null
    fp4_recipe: nvfp4
    fp4_recipe_attrs: null
    fp8: null
    fp8_amax_compute_algo: most_recent
    fp8_amax_history_len: 1
    fp8_dot_product_attention: false
    fp8_interval: 1
    fp8_margin: 0
    fp8_multi_head_attention: false
    fp8_output_proj: false
    fp8_param: false
    fp8_quantizer_factory: null
    fp8_recipe: delayed
    fp8_recipe_attrs: null
    fp8_wgrad: true
    freeze_base_model_for_mtp: false
    fused_residual_rmsnorm: false
    fused_single_qkv_rope: false
    gated_linear_unit: false
    gdn_conv_pad_alignment: null
    gdn_gated_output_norm_fusion: false
    gdn_kernel_backend: fla
    gdn_pre_gated_delta_rule_fusion: false
    gdp_cutedsl_kernel: false
    gdp_g_clamp_value: null
    gdp_num_chunk_states_to_recompute: 2
    gdp_num_householder: 3
    glu_linear_offset: 0.0
    gradient_accumulation_fusion: false
    gtp_expert_remat_nccl_ub: null
    gtp_remat_nccl_ub: null
    gtp_remat_opt_in_modules: []
    gtp_weight_remat_size: 1
    hash_moe_vocab_size: null
    hetereogenous_dist_checkpoint: false
    heterogeneous_block_specs: false
    hidden_dropout: 0.1
    hidden_size: 32
    hierarchical_context_parallel_sizes: null
    high_priority_a2a_comm_stream: false
    inference_cuda_graph_scope:
      _args_:
      - 1
      _call_: true
      _name_: none
      _target_: megatron.core.transformer.enums.InferenceCudaGraphScope
    inference_disable_triton_nvls_kernels: false
    inference_flashinfer_mxfp8_token_capacity: null
    inference_fuse_tp_communication: false
    inference_grouped_gemm_backend: vllm
    inference_moe_disable_fused_quant_kernels: false
    inference_moe_nvfp4_recipe: null
    inference_moe_router_backend: triton
    inference_moe_token_dispatcher_type: nvls
    inference_rng_tracker: false
    inference_sampling_seed: 1234
    init_method:
      _args_: []
      _partial_: true
      _target_: torch.nn.init.normal_
      mean: 0.0
      std: 0.02
    init_method_std: 0.02
    init_model_with_meta_device: false
    is_hybrid_model: true
    keep_mtp_in_bf16: false
    kitchen_attention_backend: sdpa
    kv_channels: 8
    layernorm_epsilon: 1.0e-05
    layernorm_zero_centered_gamma: true
    linear_attention_freq: null
    linear_conv_kernel_dim: 4
    linear_cp_layout: zigzag
    linear_cp_mode: headwise
    linear_key_head_dim: 128
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    linear_value_head_dim: 128
    log_max_attention_logit: false
    mamba_head_dim: 8
    mamba_kernel_backend: triton
    mamba_num_groups: 2
    mamba_num_heads: 4
    mamba_state_dim: 8
    mamba_training_ssm_states_dtype: null
    masked_softmax_fusion: false
    max_seq_length_per_sample: 64
    max_seqlen_per_dp_cp_rank: null
    memory_efficient_layer_norm: false
    mhc_fused_backend: auto
    mhc_init_gating_factor: 0.01
    mhc_keep_mappings_in_fp32: false
    mhc_learned_output_contract: true
    mhc_norm_eps_inside_sqrt: false
    mhc_num_residual_streams: 4
    mhc_recompute_attn_cuda_graph_split: false
    mhc_recompute_layer_num: null
    mhc_sinkhorn_iterations: 20
    microbatch_group_size_per_vp_stage: 1
    min_dynamic_context_parallel_size: 1
    min_offloaded_tensor_size: 1048576
    mlp_chunks_for_prefill: 1
    mlp_chunks_for_training: 1
    moe_apply_probs_on_input: false
    moe_aux_loss_coeff: 0.0
    moe_combine_bwd_dtype: bf16
    moe_deepep_num_sms: null
    moe_dispatch_fwd_dtype: bf16
    moe_enable_deepep: false
    moe_enable_routing_replay: false
    moe_ep_invariant_combine: false
    moe_expert_capacity_factor: null
    moe_expert_rank_capacity_factor: null
    moe_ffn_hidden_size: 8
    moe_flex_dispatcher_backend: deepep
    moe_flex_dispatcher_num_sms: null
    moe_grouped_gemm: true
    moe_hybridep_num_blocks_permute: null
    moe_hybridep_num_blocks_unpermute: null
    moe_hybridep_num_sms: null
    moe_hybridep_num_sms_preprocessing: 108
    moe_hybridep_pad_uneven_dispatch_inputs: false
    moe_hybridep_routing_map_mode: indices
    moe_input_jitter_eps: null
    moe_latent_size: null
    moe_layer_freq: 1
    moe_layer_recompute: false
    moe_megakernel_backend: null
    moe_megakernel_backend_config: null
    moe_mlp_glu_interleave_size: null
    moe_ncclep_zero_copy: false
    moe_num_hash_layers: 0
    moe_pad_expert_input_to_capacity: false
    moe_pad_experts_for_cuda_graph_inference: false
    moe_paged_stash: false
    moe_paged_stash_buffer_size_factor_cpu: 0.0
    moe_paged_stash_buffer_size_factor_cuda: 1.1
    moe_paged_stash_page_size: 64
    moe_per_layer_logging: false
    moe_permute_fusion: false
    moe_permute_fusion_into_hybridep: false
    moe_router_aux_loss_fusion: false
    moe_router_bias_update_rate: 0.001
    moe_router_dtype: null
    moe_router_enable_expert_bias: false
    moe_router_force_biased: null
    moe_router_force_load_balancing: false
    moe_router_fusion: false
    moe_router_group_topk: null
    moe_router_load_balancing_type: aux_loss
    moe_router_num_groups: null
    moe_router_padding_for_fp8: false
    moe_router_padding_for_quantization: false
    moe_router_pre_softmax: false
    moe_router_qb_num_bins: 1000
    moe_router_quantile_balancing_ema: 0.0
    moe_router_quantile_balancing_estimation_scope: micro_batch
    moe_router_score_function: softmax
    moe_router_skip_muon: false
    moe_router_topk: 2
    moe_router_topk_limited_devices: null
    moe_router_topk_scaling_factor: null
    moe_shared_expert_gate: false
    moe_shared_expert_glu_interleave_size: null
    moe_shared_expert_intermediate_size: null
    moe_shared_expert_overlap: false
    moe_shortcut_connection: false
    moe_shortcut_disable_mtp: false
    moe_shortcut_parallel: false
    moe_shortcut_post_norm: false
    moe_single_grouped_bias: false
    moe_single_grouped_weight: false
    moe_token_dispatcher_type: alltoall
    moe_token_drop_policy: probs
    moe_token_dropping: false
    moe_training_matches_inference: false
    moe_use_grouped_tensor: false
    moe_use_norm_before_up_proj: false
    moe_virtual_expert_load_balance: false
    moe_z_loss_coeff: null
    mrope_section: null
    mtp_ce_loss_weight: 1.0
    mtp_detach_heads: false
    mtp_hsm: false
    mtp_hybrid_override_pattern: null
    mtp_kd_logit_temperature: 1.0
    mtp_kd_loss_scale: null
    mtp_kl_loss_weight: 0.0
    mtp_loss_early_backward: false
    mtp_loss_scaling_factor: 0.1
    mtp_normalize_loss_by_main_tokens: false
    mtp_num_layers: 2
    mtp_standalone: false
    mtp_use_repeated_layer: false
    multi_latent_attention: false
    mup_attn_scale_power: 1.0
    mup_base_head_dim: null
    mup_base_hidden_size: null
    mup_embedding_mult: 1.0
    mup_output_mult: 1.0
    mup_width_mult: 1.0
    nccl_all_reduce_for_prefill: false
    no_rope_freq: null
    normalization: RMSNorm
    num_attention_heads: 4
    num_layers: 4
    num_layers_at_end_in_bf16: 1
    num_layers_at_start_in_bf16: 1
    num_layers_in_first_pipeline_stage: null
    num_layers_in_last_pipeline_stage: null
    num_microbatches_with_partial_activation_checkpoints: null
    num_moe_experts: 4
    num_query_groups: 2
    offload_modules: []
    output_layer_init_method:
      _args_: []
      _partial_: true
      _target_: torch.nn.init.normal_
      mean: 0.0
      std: 0.01
    overlap_dispatch_backward_with_experts_wgrad: false
    overlap_moe_expert_parallel_comm: false
    overlap_p2p_comm: false
    overlap_p2p_comm_warmup_flush: false
    pad_packed_seq_alignment: null
    params_dtype:
      _call_: false
      _target_: torch.bfloat16
    perform_initialization: true
    persist_layer_norm: false
    pipeline_dtype:
      _call_: false
      _target_: torch.bfloat16
    pipeline_model_parallel_comm_backend: null
    pipeline_model_parallel_layout: null
    pipeline_model_parallel_size: 1
    qk_clip: false
    qk_clip_alpha: 0.5
    qk_clip_threshold: 100
    qk_l2_norm: false
    qk_layernorm: false
    quant_recipe: null
    recompute_granularity: null
    recompute_method: null
    recompute_modules:
    - core_attn
    recompute_num_layers: null
    residual_stream_recompute_num_layers: null
    rmsnorm_impl: te
    rotary_interleaved: false
    sequence_packing_scheduler: null
    sequence_parallel: true
    softmax_scale: null
    softmax_type: vanilla
    symmetric_ar_type: null
    tensor_model_parallel_size: 2
    tensor_parallel_num_sequence_shards: 2
    tensor_parallel_num_weight_shards: 2
    test_mode: false
    tp_comm_atomic_ag: false
    tp_comm_atomic_rs: false
    tp_comm_bootstrap_backend: nccl
    tp_comm_bulk_dgrad: true
    tp_comm_bulk_wgrad: true
    tp_comm_overlap: false
    tp_comm_overlap_ag: true
    tp_comm_overlap_disable_fc1: false
    tp_comm_overlap_disable_qkv: false
    tp_comm_overlap_rs: true
    tp_comm_overlap_rs_dgrad: false
    tp_comm_split_ag: true
    tp_comm_split_rs: true
    tp_only_amax_red: false
    transformer_impl: transformer_engine
    use_cpu_initialization: null
    use_fused_mhc: false
    use_fused_weighted_squared_relu: false
    use_grouped_gemm_for_dense_mlp: false
    use_grouped_gemm_for_shared_expert: false
    use_inference_optimized_layers: false
    use_kitchen: false
    use_kitchen_attention: false
    use_mamba_mem_eff_path: true
    use_mup: false
    use_ring_exchange_p2p: false
    use_te_activation_func: false
    use_te_rng_tracker: false
    use_transformer_engine_op_fuser: false
    variable_seq_lengths: false
    virtual_pipeline_model_parallel_size: null
    wgrad_deferral_limit: 0
    wide_residual: null
    window_attn_skip_freq: null
    window_size: null
  vocab_size: 512
offline_distillation: null
optimizer:
  _target_: megatron.core.optimizer.optimizer_config.OptimizerConfig
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_eps: 1.0e-08
  adaptive_muon_beta2: 0.95
  adaptive_muon_eps: 1.0e-08
  adaptive_muon_moment2_method: adamuon
  apply_wd_to_qk_layernorm: false
  barrier_with_L1_time: true
  bf16: true
  clip_grad: 1.0
  config_logger_dir: ''
  decoupled_lr: null
  decoupled_min_lr: null
  decoupled_weight_decay: true
  dsa_indexer_clip_grad: null
  embedding_min_norm: null
  exp_avg_dtype:
    _call_: false
    _target_: torch.float32
  exp_avg_sq_dtype:
    _call_: false
    _target_: torch.float32
  fp16: false
  fp8_recipe: delayed
  grad_norm_skip_threshold: .inf
  hysteresis: 2
  initial_loss_scale: 4294967296
  layer_wise_param_layout: padded
  lion_beta1: 0.95
  lion_beta2: 0.98
  log_num_zeros_in_grad: false
  loss_scale: null
  loss_scale_window: 1000
  lr: 0.0001
  main_grads_dtype:
    _call_: false
    _target_: torch.float32
  main_params_dtype:
    _call_: false
    _target_: torch.float32
  min_loss_scale: 1.0
  min_lr: 0.0
  muon_coefficient_type: quintic
  muon_concurrent_groups: true
  muon_extra_scale_factor: 1.0
  muon_fp32_matmul_prec: medium
  muon_momentum: 0.9
  muon_nesterov: false
  muon_ns_batch_size: 1
  muon_num_ns_steps: 5
  muon_scalar_optimizer: adam
  muon_scale_mode: spectral
  muon_split_mla_qkv: false
  muon_split_qkv: true
  muon_split_qkv_per_head: false
  muon_tp_mode: duplicated
  muon_use_syrk: false
  optimizer: adam
  optimizer_cpu_offload: false
  optimizer_cuda_graph: false
  optimizer_offload_fraction: 1.0
  overlap_cpu_optimizer_d2h_h2d: false
  overlap_param_gather: false
  overlap_param_gather_with_optimizer_step: false
  params_dtype:
    _call_: false
    _target_: torch.bfloat16
  pin_cpu_grads: true
  pin_cpu_params: true
  reuse_grad_buf_for_mxfp8_param_ag: false
  rmsnorm_weight_decay_mult: null
  sgd_momentum: 0.9
  soap_shampoo_beta: 0.95
  soap_use_kl_shampoo: true
  store_param_remainders: true
  timers: null
  use_distributed_optimizer: false
  use_layer_wise_distributed_optimizer: false
  use_precision_aware_optimizer: false
  use_torch_optimizer_for_cpu_offload: false
  weight_decay: 0.01
profiling:
  _target_: megatron.training.config.common_config.ProfilingConfig
  memory_snapshot_path: snapshot.pickle
  nvtx_ranges: false
  profile_ranks: []
  profile_step_end: 12
  profile_step_start: 10
  pytorch_profiler_collect_callstack: false
  pytorch_profiler_collect_chakra: false
  pytorch_profiler_collect_shapes: false
  record_memory_history: false
  record_shapes: false
  run_workload_inspector_server: false
  use_nsys_profiler: false
  use_pytorch_profiler: false
rerun_state_machine:
  _target_: megatron.training.config.resilience_config.RerunStateMachineConfig
  check_for_nan_in_loss: true
  check_for_spiky_loss: false
  error_injection_rate: 0
  error_injection_type: transient_error
  rerun_mode: validate_results
  result_rejected_tracker_filename: null
  spiky_loss_factor: 10.0
rl:
  _target_: megatron.training.config.rl_config.RLConfig
  grpo_clamp_eps_lower: 0.01
  grpo_clamp_eps_upper: 0.01
  grpo_entropy_term_weight: 0.0
  grpo_filter_groups_with_same_reward: false
  grpo_group_size: 2
  grpo_iterations: 2
  grpo_kl_beta: 0.001
  grpo_prompts_per_step: 32
  grpo_samples_per_iteration: 64
  langrl_env_config: null
  perform_rl_step: false
  refit_execution_batch_bytes: null
  refit_method: gloo
  rl_consumption_granularity: B
  rl_default_temperature: 1.0
  rl_default_top_k: -1
  rl_default_top_p: 0.0
  rl_durable_rollout_bank: false
  rl_generation_lag: null
  rl_importance_sampling_truncation_coef: null
  rl_inference_expert_model_parallel_size: null
  rl_inference_expert_tensor_model_parallel_size: null
  rl_inference_logprobs_is_correction: false
  rl_inference_model_unified_memory_level: 0
  rl_inference_parsers: []
  rl_inference_pipeline_model_parallel_size: null
  rl_inference_tensor_model_parallel_size: null
  rl_max_inflight_requests: null
  rl_offload_inference_model_weights: false
  rl_offload_optimizer_during_inference: false
  rl_partial_rollouts: false
  rl_profile: false
  rl_profile_dir: null
  rl_prompts_per_eval: 32
  rl_rollout_bank_dir: null
  rl_rollout_bank_max_bytes: 0
  rl_rollout_only: false
  rl_sequence_packing_algo: fifo
  rl_sequence_packing_max_sequences_per_bin: 50
  rl_skip_bos_token: false
  rl_submission_granularity: B
  rl_training_cuda_graphs: false
  rl_use_sequence_packing: false
  rl_verify_model_weights_swap: false
rng:
  _target_: megatron.training.config.common_config.RNGConfig
  data_parallel_random_init: false
  inference_rng_tracker: false
  seed: 1234
  te_rng_tracker: false
scheduler:
  _target_: megatron.training.config.training_config.SchedulerConfig
  end_weight_decay: 0.01
  lr_decay_iters: 100
  lr_decay_samples: null
  lr_decay_steps: 800
  lr_decay_style: linear
  lr_warmup_fraction: null
  lr_warmup_init: 0.0
  lr_warmup_iters: 0
  lr_warmup_samples: 0
  lr_warmup_steps: 0
  lr_wsd_decay_iters: null
  lr_wsd_decay_samples: null
  lr_wsd_decay_style: exponential
  max_steps: null
  override_opt_param_scheduler: false
  start_weight_decay: 0.01
  step_lr_rescale_schedule: null
  step_lr_rescale_warmup_samples: 0
  use_checkpoint_opt_param_scheduler: false
  wd_incr_steps: 800
  weight_decay_incr_style: constant
  wsd_decay_steps: null
straggler:
  _target_: megatron.training.config.resilience_config.StragglerDetectionConfig
  disable_straggler_on_startup: false
  log_straggler: false
  straggler_ctrlr_port: 65535
  straggler_minmax_count: 1
tokenizer:
  _target_: megatron.training.config.training_config.TokenizerConfig
  chat_template: null
  merge_file: null
  metadata_path: null
  null_tokenizer_eod_id: null
  null_tokenizer_pad_id: -1
  pad_vocab_size: true
  padded_vocab_size: 512
  sft_tokenizer_prompt_format: nemotron-h-aligned
  special_tokens: null
  tiktoken_num_special_tokens: 1000
  tiktoken_pattern: null
  tokenizer_hf_no_include_special_tokens: false
  tokenizer_hf_no_use_fast: false
  tokenizer_model: tokenizer
  tokenizer_sentencepiece_ignore_extra_whitespaces: true
  tokenizer_sentencepiece_legacy: false
  tokenizer_type: HuggingFaceTokenizer
  trust_remote_code: false
  use_gigatoken: false
  vocab_extra_ids: 0
  vocab_file: null
  vocab_size: null
train:
  _target_: megatron.training.config.training_config.TrainingConfig
  check_optimizer_step_success: true
  check_weight_hash_across_dp_replicas_interval: null
  decrease_batch_size_if_needed: false
  empty_unused_memory_level: 0
  exit_duration_in_mins: null
  exit_interval: null
  exit_signal:
    _args_:
    - 15
    _call_: true
    _name_: SIGTERM
    _target_: signal.Signals
  exit_signal_handler: false
  exit_signal_handler_for_dataloader: false
  exit_signal_handler_for_training: false
  freeze_all_layers: false
  global_batch_size: 8
  gpu_sniff_test_interval: null
  iterations_to_skip: []
  manual_gc: false
  manual_gc_eval: true
  manual_gc_interval: 0
  micro_batch_size: 1
  rampup_batch_size: null
  skip_sync_grad_norm_across_mp: false
  step_batch_size_schedule: null
  train_iters: 100
  train_samples: null
  train_sync_interval: null
  vision_pretraining_type: null
validation:
  _target_: megatron.training.config.training_config.ValidationConfig
  eval_empty_cuda_cache: false
  eval_global_batch_size: 8
  eval_interval: 100
  eval_iters: 0
  eval_micro_batch_size: 1
  full_validation: false
  multiple_validation_sets: false
  skip_train: false
  start_eval_at_iter: null
  validation_set_names: null

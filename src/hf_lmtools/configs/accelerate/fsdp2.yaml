# Shards a small model's weights and optimiser state over the GPUs. For a bridge, use ddp.yaml with `shard_llm`.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT  # Each checkpoint is then an ordinary model.
  fsdp_cpu_ram_efficient_loading: false  # Every process builds the same model from the seed.

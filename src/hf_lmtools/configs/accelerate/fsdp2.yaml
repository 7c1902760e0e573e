# A small model's weights and optimiser state, sharded over the GPUs. A bridge takes ddp.yaml and `shard_llm`.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT  # so that each checkpoint is an ordinary model
  fsdp_cpu_ram_efficient_loading: false  # every process builds the same model from the seed

# Puts a full copy of the model on each GPU. Pass it to `accelerate launch --config_file`, with `--num_processes`.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU

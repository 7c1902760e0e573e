# Trains a bridge on one GPU of 24 GB or more. Add --languages, and --data if you have some.
# NLLB's weights are licensed for non-commercial use only.
# The settings are scaled from the CPU recipe, and have not been run with these backbones.
translator: facebook/nllb-200-distilled-600M
llm: Qwen/Qwen3-4B-Instruct-2507
max_sentences: 200000
written_sentences: 50000
warm_start: {encoder_steps: 20000, decoder_steps: 4000}
stage1: {device_batch_size: 16, max_steps: 4000}
stage1_decoder: {max_steps: 3000, state_passes: 3}
stage2: {device_batch_size: 2}
training: {state_buffer_rows: 16384}  # `state_buffer_gib` lowers this for long answers.

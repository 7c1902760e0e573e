# Follows the recipe of Bu and Feng (arXiv 2603.17512). Add --data for stage 1 and --task_data for stages 2 and 3.
translator: facebook/nllb-200-distilled-1.3B
llm: meta-llama/Meta-Llama-3-8B
languages: [bn, de, es, fr, ja, ru, sw, th, zh]
synthetic_sources: true
articleless_share: 0
use_chat_template: false
split_sentences: false
joint: true
bridge:
  embedding_scale: 1.0
  num_prompt_offsets: 0
  decoder_reads_tokens: false
  scores_language: true
  default_route: mappings
route_rows: 0
warm_start: {encoder_steps: 0, decoder_steps: 0}
stage1: {learning_rate: 2.0e-5, batch_size: 128, device_batch_size: 16, epochs: 3}
stage2: {learning_rate: 2.0e-5, batch_size: 128, device_batch_size: 8, epochs: 3}
stage3: {learning_rate: 2.0e-5, batch_size: 128, device_batch_size: 8, epochs: 3, state_passes: 1}
# The paper gives no other optimiser settings, so these are Trainer's defaults.
training: {adam_beta2: 0.999, warmup_steps: 0}
